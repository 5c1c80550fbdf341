//! The harness for tests, benchmarks and the demo: a real control plane and a real `hibernald`, on loopback.
//!
//! It sees the product only from outside, through `dist/` and the Kubernetes API. Every process that it starts ends
//! when its owner is dropped, or when the test process dies.
//!
//! ```no_run
//! use hibernal_hw_tests::{ControlPlane, Guest, Host, Ring};
//! use serde_json::json;
//!
//! # async fn example() -> anyhow::Result<()> {
//! let cluster = ControlPlane::start().await?;
//! let host = Host::start(&cluster, &[]).await?;
//! let mut ring = Ring::create(&cluster, "ring", 2).await?;
//! let spec = json!({"idle": {"policy": "Fixed", "after": "1s"}});
//! let operators = ring.deploy(&cluster, &host, &[Guest::Rust(0), Guest::Go(0)], spec).await?;
//! host.swapped(&operators).await?;
//! println!("woke and carried a change in {:?}", ring.send().await?);
//! # Ok(())
//! # }
//! ```

pub mod cgroup;
mod control_plane;
mod fuzz;
mod host;
mod isolation;
mod loop_disk;
mod metrics;
mod modules;
mod objects;
mod operator;
mod paths;
mod pki;
mod process;
pub mod reference;
mod relay;
mod ring;
#[cfg(test)]
mod structure;
pub mod units;
mod wait;

pub use control_plane::{ControlPlane, ControlPlaneOptions, FRONT_PROXY_USER};
pub use fuzz::fuzz;
pub use host::{Host, NODE_NAME, http_get};
pub use isolation::{ADDRESS, OTHER_ADDRESS, bring_up_network, isolated};
pub use loop_disk::LoopDisk;
pub use metrics::Metrics;
pub use modules::{Guest, compiled, digest, probe_module};
pub use operator::{Operator, Status};
pub use paths::{cache_dir, dist, files_under, repository, tool};
pub use pki::{Authority, Identity};
pub use process::{Port, Process, output};
pub use relay::Relay;
pub use ring::Ring;
pub use wait::{PATIENCE, eventually, eventually_within};
