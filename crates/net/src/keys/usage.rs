//! The `kvloom_tenant_*` series.

use kvloom_api::series::{By, labels};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::registry::Registry;

use crate::access::TokenCounts;

/// The counters of all tenants. A tenant's series outlive its keys, so that they never run backwards.
#[derive(Clone, Debug, Default)]
pub(super) struct TenantUsage {
    requests: By<Counter>,
    estimated_requests: By<Counter>,
    prompt_tokens: By<Counter>,
    cached_tokens: By<Counter>,
    completion_tokens: By<Counter>,
}

impl TenantUsage {
    pub(super) fn register(&self, registry: &mut Registry) {
        let registry = registry.sub_registry_with_prefix("kvloom_tenant");
        for (name, help, family) in [
            ("requests", "A tenant's requests, by status", &self.requests),
            ("estimated_requests", "A tenant's streams that reported no usage", &self.estimated_requests),
            ("prompt_tokens", "The tokens of a tenant's prompts, cached ones included", &self.prompt_tokens),
            ("cached_tokens", "The tokens of a tenant's prompts that came from a cache", &self.cached_tokens),
            ("completion_tokens", "The tokens generated for a tenant", &self.completion_tokens),
        ] {
            registry.register(name, help, family.clone());
        }
    }

    /// Starts a tenant's series at zero, so that a rate over them sees its first request.
    pub(super) fn add(&self, tenant: &str) {
        self.add_tokens(tenant, TokenCounts::default());
    }

    pub(super) fn count(&self, tenant: &str, status: u16, tokens: TokenCounts) {
        self.requests.get_or_create(&labels([("tenant", tenant), ("status", &status.to_string())])).inc();
        self.add_tokens(tenant, tokens);
    }

    fn add_tokens(&self, tenant: &str, tokens: TokenCounts) {
        let tenant = labels([("tenant", tenant)]);
        for (family, count) in [
            (&self.estimated_requests, Some(tokens.estimated.into())),
            (&self.prompt_tokens, tokens.prompt_tokens),
            (&self.cached_tokens, tokens.cached_tokens),
            (&self.completion_tokens, tokens.completion_tokens),
        ] {
            family.get_or_create(&tenant).inc_by(count.unwrap_or(0));
        }
    }
}
