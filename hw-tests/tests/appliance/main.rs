//! The appliance, from `hibernal flash` to a running operator. `cargo test` leaves these out; see appliance.mk.

mod aarch64;
mod board;
mod checks;
mod first_boot;
mod loop_disks;
mod machine;
mod operators;
mod power_cuts;
mod recovery;
mod ring;
mod rollback;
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
