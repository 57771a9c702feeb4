//! Environment variables, read as llm-d's programs read them.

use std::str::FromStr;

/// Looks a variable up by its name.
pub(crate) struct Env<'a>(pub &'a dyn Fn(&str) -> Option<String>);

impl Env<'_> {
    /// The variables of this process.
    pub(crate) const PROCESS: Env<'static> = Env(&|name| std::env::var(name).ok());

    /// An empty variable counts as an absent one.
    pub(crate) fn text(&self, name: &str) -> Option<String> {
        self.0(name).map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
    }

    /// A bad value is no error: Kubernetes itself sets `NAME_PORT=tcp://...` for a service called NAME.
    pub(crate) fn parsed<T: FromStr>(&self, name: &str) -> Option<T> {
        let text = self.text(name)?;
        text.parse().inspect_err(|_| tracing::warn!("ignoring {name}={text:?}, which is not a valid number")).ok()
    }

    pub(crate) fn is_on(&self, name: &str) -> bool {
        self.text(name).is_some_and(|text| ["1", "t", "true"].contains(&text.to_lowercase().as_str()))
    }
}
