//! Starts the task that takes an appliance through its OS updates.

use std::num::NonZeroU64;

use crate::compiler::memory_cap;
use crate::delivery::Delivery;
use crate::host::Setup;

pub fn start(setup: &Setup, compile_memory: Option<NonZeroU64>, delivery: &Delivery) {
    let settings = hibernal_update::Settings {
        node: setup.node_name.clone(),
        data_dir: setup.data_dir.clone(),
        engine: setup.runtime.engine_id().to_owned(),
        compile_memory: Box::new(move || memory_cap(compile_memory)),
    };
    hibernal_update::start(settings, setup.client.clone(), delivery.clone());
}
