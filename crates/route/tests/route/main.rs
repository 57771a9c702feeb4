mod index;
mod placement;
mod properties;

use kvloom_route::{EndpointId, Policy, Prompt, PromptBuilder, PromptKind, Router, Tokens};

const ROOMY: Tokens = 1 << 20;

fn fleet(policy: Policy, workers: usize, capacity: Tokens) -> (Router, Vec<EndpointId>) {
    let mut router = Router::new(policy);
    let ids: Vec<_> = (0..workers).map(|_| router.add(capacity)).collect();
    for &id in &ids {
        router.set_up(id, true);
    }
    (router, ids)
}

fn chat(messages: &[impl AsRef<str>]) -> Prompt {
    let mut builder = PromptBuilder::new(PromptKind::Conversation, "model", "");
    for message in messages {
        builder.text(message.as_ref());
        builder.end_message();
    }
    builder.finish()
}

fn completion(ids: impl IntoIterator<Item = u32>) -> Prompt {
    let mut builder = PromptBuilder::new(PromptKind::Completion, "model", "");
    ids.into_iter().for_each(|id| builder.token(id));
    builder.finish()
}
