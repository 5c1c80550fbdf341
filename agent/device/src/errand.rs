//! The steps that `hibernald` asks for. systemd connects the socket to standard input and output.

use std::io::{stdin, stdout};

use anyhow::{Context, Result};
use hibernal_errand::{Errand, Reply, serve};

use crate::{Root, datastore, os, reset};

/// Answers one request.
pub fn run(root: &Root) -> Result<()> {
    let logged = |errand: Errand, reply: &mut Reply| {
        eprintln!("asked for {errand:?}");
        dispatch(root, errand, reply).map_err(|error| format!("{error:#}")).inspect_err(|cause| eprintln!("{cause}"))
    };
    serve(stdin().lock(), stdout().lock(), logged).context("cannot answer hibernald")
}

fn dispatch(root: &Root, errand: Errand, reply: &mut Reply) -> Result<()> {
    match errand {
        Errand::InstallOs { file, urgent, retry } => os::install(root, &file, urgent, retry, reply),
        Errand::StagePreviousOs { restore_datastore } => os::stage_previous(root, restore_datastore),
        Errand::CancelOs => os::cancel(root),
        Errand::SwitchOs => os::switch(root),
        Errand::BackUp => datastore::export(root).map(|file| reply.file(file)),
        Errand::Reset { forget } => reset::request(root, forget),
    }
}
