use std::collections::BTreeSet;
use std::path::Path;
use std::slice;
use std::sync::{Arc, OnceLock};

use kvloom_api::{Conversation, Function, Grammar, MarkedText, SamplingDefaults, Tools};
use serde_json::{Map, Value};

use crate::calls::Looseness;
use crate::grammar::Compiler;
use crate::reply::ReplyFormat;
use crate::settings::{read_json, read_settings, read_text};
use crate::template::{ChatTemplate, DEFAULT, TOOL_USE};
use crate::{CallSpelling, FileError, Forms, Guide, ModelFiles, PromptError, Reasoning, Sorter, Steering, Tokenizer};

/// How one model reads and writes text. Workers of one process share it.
pub struct PromptFormat {
    tokenizer: Arc<Tokenizer>,
    template: Option<ChatTemplate>,
    /// Takes the place of `template` when a conversation offers tools.
    tool_use_template: Option<ChatTemplate>,
    reply: ReplyFormat,
    eos_ids: Vec<u32>,
    sampling: SamplingDefaults,
    /// Made when it is first needed.
    compiler: OnceLock<Result<Compiler, String>>,
    reply_opener: OnceLock<Option<Vec<u32>>>,
}

/// What a model's files say of its text.
pub(crate) struct Contents {
    pub(crate) tokenizer: Tokenizer,
    /// As in `tokenizer_config.json`.
    pub(crate) settings: Value,
    /// The end tokens that they list by id.
    pub(crate) eos_ids: BTreeSet<u32>,
    pub(crate) sampling: SamplingDefaults,
}

impl Contents {
    fn read(files: &ModelFiles) -> Result<Contents, FileError> {
        let (settings, tokenizer) =
            (read_settings(files.tokenizer_config.as_deref())?, Tokenizer::load(&files.tokenizer)?);
        let (config, generation) = (read_json::<Value>(&files.config)?, files.generation_config.as_deref());
        let listed = [&config, &config["text_config"], &read_settings(generation)?].map(listed_eos_ids);
        let sampling = generation.map(read_json).transpose()?.unwrap_or_default();
        Ok(Contents { tokenizer, settings, eos_ids: listed.into_iter().flatten().collect(), sampling })
    }
}

impl PromptFormat {
    /// Reads every file but the weights.
    pub fn load(files: &ModelFiles) -> Result<PromptFormat, FileError> {
        let Contents { tokenizer, settings, mut eos_ids, sampling } = if kvloom_gguf::is_gguf(&files.config) {
            crate::gguf::read(&files.config)?
        } else {
            Contents::read(files)?
        };
        let mut tokens = special_tokens(&read_settings(files.special_tokens_map.as_deref())?);
        tokens.extend(special_tokens(&settings));
        let template = load_template(files, DEFAULT, &settings, &tokens)?;
        let tool_use_template = load_template(files, TOOL_USE, &settings, &tokens)?;
        let reply = ReplyFormat::of(tool_use_template.as_ref().or(template.as_ref()));
        let named =
            tokens.get("eos_token").and_then(Value::as_str).into_iter().chain(reply.dialect.end_tokens.iter().copied());
        eos_ids.extend(named.filter_map(|token| tokenizer.token_id(token)));
        Ok(PromptFormat {
            tokenizer: Arc::new(tokenizer),
            template,
            tool_use_template,
            reply,
            eos_ids: eos_ids.into_iter().collect(),
            sampling,
            compiler: OnceLock::new(),
            reply_opener: OnceLock::new(),
        })
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// Every token that any of the model's files names as ending a reply.
    pub fn eos_ids(&self) -> &[u32] {
        &self.eos_ids
    }

    pub fn sampling_defaults(&self) -> SamplingDefaults {
        self.sampling
    }

    /// Takes milliseconds, and longer the first time.
    pub fn compile(&self, grammar: &Grammar) -> Result<Guide, PromptError> {
        let compiler = self.compiler.get_or_init(|| Compiler::new(&self.tokenizer, &self.eos_ids));
        compiler.as_ref().map_err(|reason| PromptError::Grammar(reason.clone()))?.compile(grammar)
    }

    /// The grammar of a reply that must call one of `tools`.
    pub fn calls_only(&self, tools: &Tools) -> Result<Grammar, PromptError> {
        self.reply.dialect.calls_only(tools, &self.tokenizer)
    }

    /// Compiles [`Self::calls_only`]. A schema that cannot be enforced is loosened, unless it is strict and the call is
    /// forced.
    pub fn compile_calls(&self, tools: &Tools) -> Result<(Grammar, Guide), PromptError> {
        let grammar = self.calls_only(tools)?;
        let grammar = match self.compile(&grammar) {
            Err(PromptError::Grammar(_)) => {
                let functions = tools.functions.iter().map(|function| self.enforceable(function, tools.required));
                self.calls_only(&Tools { functions: functions.collect::<Result<_, _>>()?, ..*tools })?
            }
            outcome => return outcome.map(|guide| (grammar, guide)),
        };
        self.compile(&grammar).map(|guide| (grammar, guide))
    }

    /// What holds a call that is not forced to `tools` and the template's spelling, if the dialect needs and allows that.
    pub fn compile_spelling(&self, tools: &Tools) -> Result<Option<CallSpelling>, PromptError> {
        let Some((marker, grammar)) = self.reply.dialect.any_call(tools, &self.tokenizer) else { return Ok(None) };
        let mut guide = match self.compile(&grammar) {
            // The fault is the model's, such as having no end token, and its calls can still be read.
            Err(PromptError::Grammar(_)) => return Ok(None),
            outcome => outcome?,
        };
        self.tokenizer.encode(marker, false)?.into_iter().for_each(|token| guide.accept(token));
        Ok(guide.next_tokens().is_ok().then_some(CallSpelling { marker, guide }))
    }

    /// `function`, with as much of its schema as a grammar can hold a call to.
    fn enforceable(&self, function: &Function, is_forced: bool) -> Result<Function, PromptError> {
        let check = |function: Function| {
            let mut alone = Tools { functions: vec![function], required: true, parallel: false };
            self.compile(&self.calls_only(&alone)?).map(|_| alone.functions.remove(0))
        };
        let mut looser = Looseness::ALL.into_iter().filter(|_| !(function.strict && is_forced));
        let mut outcome = check(function.clone());
        while let Err(PromptError::Grammar(cause)) = &outcome {
            let refusal = || PromptError::Grammar(format!("in the tool `{}`: {cause}", function.name));
            outcome = check(looser.next().ok_or_else(refusal)?.apply(function));
        }
        outcome
    }

    /// For the reply to a conversation that was rendered as `prompt`.
    pub fn reasoning(&self, prompt: &str) -> Reasoning {
        self.reply.reasoning(prompt)
    }

    /// For a reply that has a grammar. Unless `is_chat`, the end of `prompt` must show that reasoning comes next.
    pub fn reasoning_before_grammar(&self, prompt: &str, is_chat: bool) -> Reasoning {
        self.reply.reasoning_before_grammar(prompt, is_chat)
    }

    /// The most tokens of reasoning that the conversation's effort allows, if the template cannot tell the model.
    pub fn effort_budget(&self, conversation: &Conversation) -> Option<usize> {
        self.reply.effort_budget(&conversation.variables)
    }

    /// Holds a reply to at most `budget` tokens of reasoning, and then to `forms`. `None` if that restricts nothing.
    pub fn steering(&self, forms: &Forms, reasoning: Reasoning, budget: Option<usize>) -> Option<Steering> {
        self.reply.steering(&self.tokenizer, &self.eos_ids, forms, reasoning, budget)
    }

    pub fn sorter(&self, tools: Option<&Tools>, reasoning: Reasoning) -> Sorter {
        self.reply.sorter(&self.tokenizer, tools, reasoning)
    }

    /// The positions in a prompt at which a reply begins. They are read from its tokens, so a conversation has the same
    /// ones whether it comes as messages, as text or as token ids.
    pub fn replies_in(&self, prompt: &[u32]) -> Vec<usize> {
        let Some(opener) = self.reply_opener.get_or_init(|| self.find_reply_opener()) else { return Vec::new() };
        let windows = prompt.windows(opener.len()).zip(opener.len()..);
        windows.filter(|(window, _)| window == opener).map(|(_, end)| end).collect()
    }

    pub fn render(&self, mut conversation: Conversation) -> Result<MarkedText, PromptError> {
        let for_tools = self.tool_use_template.as_ref().filter(|_| conversation.variables.contains_key("tools"));
        let template = for_tools.or(self.template.as_ref()).ok_or(PromptError::NoTemplate)?;
        self.reply.translate(template.source(), &mut conversation.variables);
        template.render(conversation, self.reply.dialect)
    }
}

/// The template of that `name`, if the model has one. Files of templates win over `tokenizer_config.json`.
fn load_template(
    files: &ModelFiles,
    name: &str,
    settings: &Value,
    special_tokens: &Map<String, Value>,
) -> Result<Option<ChatTemplate>, FileError> {
    let (path, source) = match (&files.tool_use_template, &files.chat_template, &files.tokenizer_config) {
        (Some(path), ..) if name == TOOL_USE => (path, Some(read_text(path)?)),
        (_, Some(path), _) => (path, named(&read_templates(path)?, name)),
        (_, None, Some(path)) => (path, named(&settings["chat_template"], name)),
        (_, None, None) => return Ok(None),
    };
    let template = source.map(|source| ChatTemplate::new(&source, special_tokens.clone())).transpose();
    template.map_err(|error| FileError::unreadable(path, format!("the chat template is not valid ({error})")))
}

fn read_templates(path: &Path) -> Result<Value, FileError> {
    let is_json = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
    let templates = if is_json { read_json::<Value>(path)?["chat_template"].clone() } else { read_text(path)?.into() };
    if templates.is_null() || templates.as_str().is_some_and(|text| text.trim().is_empty()) {
        return Err(FileError::unreadable(path, "it holds no chat template"));
    }
    Ok(templates)
}

/// `templates` is the default one alone, a list of `{"name", "template"}`, or a map from names.
fn named(templates: &Value, name: &str) -> Option<String> {
    let template = match templates {
        Value::Array(list) => &list.iter().find(|entry| entry["name"] == name)?["template"],
        Value::String(_) if name == DEFAULT => templates,
        _ => &templates[name],
    };
    template.as_str().map(Into::into)
}

/// A token is written as its text, or as an object that holds the text.
fn special_tokens(settings: &Value) -> Map<String, Value> {
    let lists = [settings, &settings["extra_special_tokens"]].into_iter().filter_map(Value::as_object);
    let entries = lists.flatten().filter(|(name, _)| name.ends_with("_token"));
    entries
        .filter_map(|(name, token)| Some((name.clone(), token.get("content").unwrap_or(token).as_str()?.into())))
        .collect()
}

/// `eos_token_id` is one id or a list.
fn listed_eos_ids(config: &Value) -> Vec<u32> {
    let value = &config["eos_token_id"];
    let ids = value.as_array().map_or(slice::from_ref(value), Vec::as_slice);
    ids.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect()
}
