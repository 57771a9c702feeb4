//! Starting the workers of one process: loading their models, and sharing out cores and memory.

use anyhow::{Context, ensure};
use kvloom_api::{BodyBudget, ResponseStore, Task};
use kvloom_engine::{Cores, Engine, EngineConfig, EngineInfo, Pooler};
use kvloom_route::AffinityConfig;
use kvloom_worker::{KvChannel, Metrics, PoolingWorker, Worker, WorkerOptions};

use crate::cli::listen::ListenFlags;
use crate::worker::engine::EngineFlags;
use crate::worker::model::{AnyModel, Loaded, Needs};
use crate::worker::pooling::LoadedPooler;

#[derive(Clone, Copy)]
pub(crate) struct Layout<'a> {
    /// For each model that generates. Any other has one.
    pub(crate) workers: usize,
    /// The engines of each.
    pub(crate) ranks: usize,
    /// Among the ranks of each.
    pub(crate) affinity: Option<AffinityConfig>,
    /// Where other workers pull KV from.
    pub(crate) channel_host: &'a str,
    /// Those after the one that the flags name.
    pub(crate) more_models: &'a [String],
    /// Whether the first model that generates computes the documents that others embed or rank highly.
    pub(crate) warms_spans: bool,
}

pub(crate) struct Started {
    pub(crate) models: Vec<StartedModel>,
    pub(crate) metrics: Metrics,
}

/// Equal workers over one copy of the weights.
pub(crate) struct StartedModel {
    pub(crate) name: String,
    pub(crate) task: Task,
    /// One for each worker.
    pub(crate) routers: Vec<axum::Router>,
    /// These two are absent unless the model generates.
    pub(crate) workers: Vec<Worker>,
    pub(crate) info: Option<EngineInfo>,
}

/// What the workers of all models share.
struct Process<'a> {
    flags: &'a EngineFlags,
    layout: Layout<'a>,
    config: EngineConfig,
    /// The nth engines of all models take turns at the nth of these.
    cores: Vec<Cores>,
    channel: KvChannel,
    max_body_bytes: usize,
    body_budget: BodyBudget,
    metrics: Metrics,
}

impl EngineFlags {
    pub(crate) async fn start(&self, layout: Layout<'_>, listen: &ListenFlags) -> anyhow::Result<Started> {
        let engines = layout.workers * layout.ranks;
        let process = Process {
            flags: self,
            layout,
            config: self.config(engines),
            cores: (0..engines).map(|_| Cores::default()).collect(),
            channel: self.kv.channel(layout.channel_host).await?,
            max_body_bytes: listen.max_body_size(),
            body_budget: BodyBudget::new(listen.max_total_body_size()),
            metrics: Metrics::default(),
        };
        let (mut generators, mut poolers) = (Vec::new(), Vec::new());
        for (place, (names, model)) in process.load().await?.into_iter().enumerate() {
            match model {
                AnyModel::Generator(loaded) => generators.push((place, names, loaded)),
                AnyModel::Pooler(loaded) => poolers.push((place, names, *loaded)),
            }
        }
        let can_warm = generators.first().is_some_and(|(.., first)| !first.model.config().has_recurrent_layers());
        ensure!(
            !layout.warms_spans || can_warm && !poolers.is_empty(),
            "--warm-spans needs a model that embeds or reranks, and one without recurrent layers that generates"
        );
        let free = generators.last().map_or(0, |(.., last)| last.memory.for_each_of(engines * generators.len()));
        let mut models = Vec::new();
        for (index, (place, names, loaded)) in generators.into_iter().enumerate() {
            models.push((place, process.start_generator(names, loaded, index, free).await?));
        }
        let warms = models.first().filter(|_| layout.warms_spans).map(|(_, first)| first.workers.clone());
        for (place, names, loaded) in poolers {
            models.push((place, process.start_pooler(names, loaded, warms.clone().unwrap_or_default())?));
        }
        models.sort_by_key(|&(place, _)| place);
        Ok(Started { models: models.into_iter().map(|(_, model)| model).collect(), metrics: process.metrics })
    }
}

impl Process<'_> {
    /// Each model with its names, in order.
    async fn load(&self) -> anyhow::Result<Vec<(Vec<String>, AnyModel)>> {
        let (flags, more) = (self.flags, self.layout.more_models);
        let mut names = flags.served_model_name.clone();
        names.extend(names.is_empty().then(|| flags.model.model.clone()));
        if let Some((_, twice)) =
            more.iter().enumerate().find(|&(index, name)| names.contains(name) || more[..index].contains(name))
        {
            anyhow::bail!("the model {twice} is named twice");
        }
        let needs = flags.needs(&self.config);
        let mut models = vec![(names, flags.model.load(needs.clone()).await?)];
        for name in more {
            let is_first = models.iter().all(|(_, model)| matches!(model, AnyModel::Pooler(_)));
            let needs = Needs { draft: needs.draft.clone().filter(|_| is_first), ..needs.clone() };
            let model = flags.model.for_another(name, is_first).load(needs).await;
            models.push((vec![name.clone()], model.with_context(|| format!("cannot load {name}"))?));
        }
        Ok(models)
    }

    /// `index` counts the models that generate, and each engine has `free` bytes to itself.
    async fn start_generator(
        &self,
        names: Vec<String>,
        loaded: Loaded,
        index: usize,
        free: u64,
    ) -> anyhow::Result<StartedModel> {
        let (flags, Layout { workers, ranks, affinity, .. }) = (self.flags, self.layout);
        let Loaded { model, prompts, sight, draft, .. } = loaded;
        // A start token that a model's prompts never have may draw no attention to itself, as Granite 4's does not. All the
        // KV that follows it is then far from what a real prompt gives.
        let span_anchor = prompts.first_token().filter(|_| !model.config().anchors_spans_on_start_token());
        let mut config = EngineConfig { draft, span_anchor, ..self.config.clone() };
        let within_memory = || config.cache_memory_within(&*model, free);
        config.kv_cache_memory = flags.kv_cache_memory.map_or_else(within_memory, |size| size.as_u64());
        let start =
            |cores: &Cores| Engine::start(model.clone(), &EngineConfig { cores: cores.clone(), ..config.clone() });
        let engines = self.cores.iter().map(start).collect::<Result<Vec<_>, _>>()?;
        if index == 0 {
            flags.events.start(&engines).await?;
        }
        let (name, info) = (names[0].clone(), *engines[0].info());
        let options = WorkerOptions {
            model_names: names,
            max_body_bytes: self.max_body_bytes,
            body_budget: self.body_budget.clone(),
            channel: Some(self.channel.clone()),
            auto_spans: flags.auto_spans(),
            affinity,
            disk: flags.kv.disk(&engines[0])?,
            responses: ResponseStore::new(flags.max_stored_responses_size.as_u64().try_into().unwrap_or(usize::MAX)),
            ..WorkerOptions::new(&name)
        };
        tracing::info!(
            kernels = %flags.model.kernels,
            workers,
            ranks,
            threads = config.threads,
            context = info.max_model_len,
            cache_tokens = info.num_blocks * info.block_size,
            "loaded {name}",
        );
        let worker = |(number, ranks): (usize, &[Engine])| {
            let vision = sight.as_ref().map(|sight| sight.start(config.threads * ranks.len())).transpose()?;
            let (options, first) =
                (WorkerOptions { vision, ..options.clone() }, index * engines.len() + number * ranks.len());
            Ok(Worker::new(ranks, prompts.clone(), options, &self.metrics, first))
        };
        let workers: Vec<_> = engines.chunks(ranks).enumerate().map(worker).collect::<anyhow::Result<_>>()?;
        let routers = workers.iter().map(Worker::router).collect();
        Ok(StartedModel { name, task: Task::Generate, routers, workers, info: Some(info) })
    }

    fn start_pooler(
        &self,
        names: Vec<String>,
        loaded: LoadedPooler,
        warms: Vec<Worker>,
    ) -> anyhow::Result<StartedModel> {
        let (LoadedPooler { model, tokenizer }, threads) = (loaded, self.config.threads);
        let (name, config) = (names[0].clone(), model.config().clone());
        EngineConfig { threads, ..EngineConfig::default() }.check(config.max_tokens)?;
        tracing::info!(kernels = %self.flags.model.kernels, threads, context = config.max_tokens, "loaded {name}");
        let worker = PoolingWorker {
            pooler: Pooler::start(model, threads, self.cores[0].clone()).context("cannot start the model's threads")?,
            config,
            tokenizer,
            model_names: names,
            max_body_bytes: self.max_body_bytes,
            body_budget: self.body_budget.clone(),
            warms,
        };
        Ok(StartedModel {
            name,
            task: worker.task(),
            routers: vec![worker.into_router(&self.metrics)],
            workers: Vec::new(),
            info: None,
        })
    }
}
