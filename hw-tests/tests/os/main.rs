//! OS updates as far as they go without a boot: the CLI, RAUC's signing, and daemons on a real API server.
//! `make test-updates` boots the rest.

mod appliance;
mod engine;
mod making;
mod rollout;
mod stub;
#[path = "../fleet/workstation.rs"]
#[allow(dead_code, reason = "it is shared with the tests that flash")]
mod workstation;
