//! Loading the model that a tuning program is given.

use std::error::Error;
use std::path::Path;
use std::sync::Arc;

use kvloom_model::{Arithmetic, CpuModel, Isa, ModelConfig, Pool, Precision};
use kvloom_prompt::ModelFiles;

/// `model` is as for `kvloom serve`. `arithmetic` is a kernel path, and then any of `int8`, `int4` and `kv8`, with commas.
pub(crate) fn load(model: &str, arithmetic: &str) -> Result<Arc<CpuModel>, Box<dyn Error>> {
    let mut words = arithmetic.split(',');
    let mut arithmetic = Arithmetic::from(words.next().unwrap_or_default().parse::<Isa>()?);
    for word in words {
        match word {
            "int8" => arithmetic.precision = Precision::Int8,
            "int4" => arithmetic.precision = Precision::Int4,
            "kv8" => arithmetic.int8_kv = true,
            _ => return Err(format!("`{word}` is not int8, int4 or kv8").into()),
        }
    }
    let (files, cache) = (ModelFiles::fetch(model)?, std::env::var_os("KVLOOM_WEIGHT_CACHE_DIR"));
    let (config, cache) = (ModelConfig::read(&files.config)?, cache.as_ref().map(Path::new));
    Ok(Arc::new(CpuModel::load_through(cache, config, &files.weights, arithmetic, Pool::default_threads())?))
}
