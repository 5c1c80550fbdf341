//! The appliance, from `hibernal flash` to a running operator. `cargo test` leaves these out; see appliance.mk.

mod aarch64;
mod administration;
mod board;
mod checks;
mod first_boot;
mod footprint;
mod joining;
mod loop_disks;
mod machine;
mod node;
mod offline;
mod operators;
mod peripherals;
mod power_cuts;
#[allow(dead_code, reason = "the tests of delivery use more of it")]
#[path = "../delivery/proxy.rs"]
mod proxy;
mod recovery;
mod released;
mod ring;
mod rollback;
#[allow(dead_code, reason = "the tests of delivery use more of it")]
#[path = "../delivery/server.rs"]
mod server;
mod site;
#[path = "../fleet/small_image.rs"]
mod small_image;
mod sticks;
#[path = "../os/stub.rs"]
mod stub;
mod systems;
mod tunnel;
mod updates;
mod volatile;
#[path = "../fleet/workstation.rs"]
mod workstation;
