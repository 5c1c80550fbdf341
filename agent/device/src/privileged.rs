//! The steps that `hibernald` asks for. systemd connects the socket to standard input and output.

use std::io::{stdin, stdout};

use anyhow::{Context, Result};
use hibernal_config::signed::{self, Envelope};
use hibernal_privileged::{Reply, Request, serve};

use crate::k3s::bundled_images;
use crate::{Root, datastore, diagnosis, os, reset, settings, tool};

/// Answers one request.
pub fn run(root: &Root) -> Result<()> {
    let logged = |request: Request, reply: &mut Reply| {
        eprintln!("asked for {:.200}", format!("{request:?}"));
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
        Request::BackUp => Ok(reply.file(datastore::export(root)?)?),
        Request::Reset { forget } => reset::request(root, forget),
        Request::Status => send_json(reply, diagnosis::status(root)?),
        Request::Journal { unit, lines, previous } => {
            diagnosis::journal(unit.as_deref(), lines, previous).map(|text| reply.bytes(text.into()))
        }
        Request::Reboot => tool::reboot_soon(),
        Request::Settings => send_json(reply, settings::state(root)?),
        Request::ConfirmSettings { serial } => send_json(reply, settings::confirm(root, serial)?),
        Request::Signed { envelope } => {
            let envelope = Envelope::parse(&envelope).map_err(anyhow::Error::msg)?;
            match envelope.open(&root.config()?).map_err(anyhow::Error::msg)? {
                signed::Request::Change { serial, fields, trial_seconds } => {
                    send_json(reply, settings::change(root, &envelope, serial, fields, trial_seconds)?)
                }
                signed::Request::Support => diagnosis::support_bundle(root).map(|sealed| reply.bytes(sealed)),
            }
        }
        Request::ImportImages { file, names } => bundled_images::import(root, &file, &names),
        Request::KeepImages { names } => bundled_images::keep(root, &names),
    }
}

fn send_json(reply: &mut Reply, value: impl serde::Serialize) -> Result<()> {
    reply.bytes(serde_json::to_vec(&value)?);
    Ok(())
}
