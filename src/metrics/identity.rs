//! Reads of Secrets, requests for tokens, and runs of providers.

use metrics::counter;

declare! {
    describe_counter PROVIDER_REQUESTS = "imgmeta_provider_requests_total" "Runs of a plugin or cloud provider.";
    describe_counter SECRET_READS = "imgmeta_secret_reads_total" "Reads of a Secret or ServiceAccount by name.";
    describe_counter TOKEN_REQUESTS = "imgmeta_service_account_tokens_total" "Requests for a ServiceAccount's token.";
}

pub(super) fn start() {
    describe();
}

pub fn provider_request(provider: &str, succeeded: bool) {
    let result = if succeeded { "ok" } else { "error" };
    counter!(PROVIDER_REQUESTS, "provider" => provider.to_owned(), "result" => result).increment(1);
}

pub fn secret_read(kind: &'static str, result: &'static str) {
    counter!(SECRET_READS, "kind" => kind, "result" => result).increment(1);
}

pub fn token_request(result: &'static str) {
    counter!(TOKEN_REQUESTS, "result" => result).increment(1);
}
