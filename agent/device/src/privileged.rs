//! The steps that `hibernald` asks for. systemd connects the socket to standard input and output.

use std::io::{stdin, stdout};

use anyhow::{Context, Result};
use hibernal_privileged::{Reply, Request, serve};

use crate::{Root, datastore, os, reset};

/// Answers one request.
pub fn run(root: &Root) -> Result<()> {
    let logged = |request: Request, reply: &mut Reply| {
        eprintln!("asked for {request:?}");
        dispatch(root, request, reply).map_err(|error| format!("{error:#}")).inspect_err(|cause| eprintln!("{cause}"))
    };
    serve(stdin().lock(), stdout().lock(), logged).context("cannot answer hibernald")
}

fn dispatch(root: &Root, request: Request, reply: &mut Reply) -> Result<()> {
    match request {
        Request::InstallOs { file, urgent, retry } => os::install(root, &file, urgent, retry, reply),
        Request::StagePreviousOs { restore_datastore } => os::stage_previous(root, restore_datastore),
        Request::CancelOs => os::cancel(root),
        Request::SwitchOs => os::switch(root),
        Request::BackUp => datastore::export(root).map(|file| reply.file(file)),
        Request::Reset { forget } => reset::request(root, forget),
    }
}
