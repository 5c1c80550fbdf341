//! Pushing a module to an OCI registry, in the CNCF Wasm artifact layout.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, io};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use hibernal_base::Digest;
use hibernal_bundle::oci::{WASM_LAYER, docker_logins, parse_reference};
use hibernal_bundle::{Blob, Error, read_text};
use oci_client::client::{Certificate, CertificateEncoding, ClientConfig, ClientProtocol};
use oci_client::manifest::OCI_IMAGE_MEDIA_TYPE;
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, RegistryOperation};
use serde_json::{Value, json};
use wasmparser::{Parser, Payload};

use crate::terminal;

const WASM_CONFIG: &str = "application/vnd.wasm.config.v0+json";
const CHUNK: usize = 256 << 10;
const TEXT_LIMIT: u64 = 4 << 20;

/// How to reach a registry.
#[derive(clap::Args)]
#[command(next_help_heading = "Registry")]
pub struct Access {
    /// The user to log in as [default: the login in Docker's config.json, or none]
    #[arg(long, requires = "password_stdin")]
    username: Option<String>,
    /// Read that user's password from standard input
    #[arg(long, requires = "username")]
    password_stdin: bool,
    /// A certificate authority to trust beside the system's
    #[arg(long, value_name = "FILE.pem")]
    ca_file: Option<PathBuf>,
    /// Speak to the registry without TLS
    #[arg(long)]
    plain_http: bool,
}

/// Uploads the module unless the registry has it, and then its configuration and manifest.
pub async fn publish(file: &Path, url: &str, access: Access) -> Result<()> {
    let reference = parse_reference(url)?;
    let blob = Blob::of_module(file)?;
    let module = Bytes::from(fs::read(file).map_err(Error::file("read", file))?);
    let config = config(&module, blob.digest).with_context(|| format!("{} is damaged", file.display()))?.to_string();
    let config_digest = Digest::of(config.as_bytes()).to_string();
    let title = json!({"org.opencontainers.image.title": file.file_name().unwrap_or_default().to_string_lossy()});
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": OCI_IMAGE_MEDIA_TYPE,
        "config": {"mediaType": WASM_CONFIG, "digest": config_digest, "size": config.len()},
        "layers": [{"mediaType": WASM_LAYER, "digest": blob.digest, "size": blob.size, "annotations": title}],
    });

    let (client, login) = (client(&access)?, login(&access, &reference)?);
    let bar = terminal::progress_bar("uploading", blob.size);
    let chunks = (0..module.len()).step_by(CHUNK).map(move |start| {
        bar.set_position(start as u64);
        Ok(module.slice(start..module.len().min(start + CHUNK)))
    });
    let push = async {
        client.auth(&reference, &login, RegistryOperation::Push).await?;
        let digest = blob.digest.to_string();
        if !client.blob_exists(&reference, &digest).await.unwrap_or(false) {
            client.push_blob_stream(&reference, futures::stream::iter(chunks), &digest, Some(blob.size)).await?;
        }
        client.push_blob(&reference, config, &config_digest).await?;
        let media_type = http::HeaderValue::from_static(OCI_IMAGE_MEDIA_TYPE);
        client.push_manifest_raw(&reference, manifest.to_string(), media_type).await
    };
    push.await.with_context(|| format!("cannot publish to {url}"))?;
    terminal::print(&format!("module:\n  url: {url}\n  digest: {}", blob.digest))
}

/// The artifact's configuration. Its time is fixed, so that publishing a module again gives the same manifest.
fn config(module: &[u8], digest: Digest) -> Result<Value> {
    let mut config =
        json!({"created": "1970-01-01T00:00:00Z", "architecture": "wasm", "os": "wasip1", "layerDigests": [digest]});
    if !Parser::is_component(module) {
        return Ok(config);
    }
    let (mut imports, mut exports, mut depth) = (Vec::new(), Vec::new(), 0);
    for payload in Parser::new(0).parse_all(module) {
        match payload? {
            Payload::Version { .. } => depth += 1,
            Payload::End(_) => depth -= 1,
            Payload::ComponentImportSection(section) if depth == 1 => {
                imports.extend(section.into_iter().map(|import| import.map(|import| import.name.name)));
            }
            Payload::ComponentExportSection(section) if depth == 1 => {
                exports.extend(section.into_iter().map(|export| export.map(|export| export.name.name)));
            }
            _ => {}
        }
    }
    let [imports, exports] = [imports, exports].map(|names| names.into_iter().collect::<Result<Vec<_>, _>>());
    (config["os"], config["component"]) = ("wasip2".into(), json!({"imports": imports?, "exports": exports?}));
    Ok(config)
}

fn client(access: &Access) -> Result<Client> {
    let mut config = ClientConfig {
        protocol: if access.plain_http { ClientProtocol::Http } else { ClientProtocol::Https },
        // Every registry takes a blob in one request; not all take it in chunks.
        use_monolithic_push: true,
        connect_timeout: Some(Duration::from_secs(30)),
        ..ClientConfig::default()
    };
    if let Some(path) = &access.ca_file {
        let data = read_text(path, TEXT_LIMIT)?.into_bytes();
        config.extra_root_certificates.push(Certificate { encoding: CertificateEncoding::Pem, data });
    }
    Client::try_from(config).context("cannot set up TLS")
}

fn login(access: &Access, reference: &Reference) -> Result<RegistryAuth> {
    if let Some(user) = &access.username {
        let password = io::read_to_string(io::stdin()).context("cannot read the password")?;
        return Ok(RegistryAuth::Basic(user.clone(), password.trim_end_matches(['\r', '\n']).to_owned()));
    }
    let folder = env::var_os("DOCKER_CONFIG").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".docker")));
    let Some(path) = folder.map(|folder| folder.join("config.json")).filter(|path| path.exists()) else {
        return Ok(RegistryAuth::Anonymous);
    };
    let unreadable = || format!("{} holds no usable login for {}", path.display(), reference.registry());
    let Some(login) =
        docker_logins(read_text(&path, TEXT_LIMIT)?.as_bytes(), reference).with_context(unreadable)?.into_iter().next()
    else {
        return Ok(RegistryAuth::Anonymous);
    };
    let pair = BASE64_STANDARD.decode(login).ok().and_then(|pair| String::from_utf8(pair).ok()).unwrap_or_default();
    let (user, password) = pair.split_once(':').with_context(unreadable)?;
    Ok(RegistryAuth::Basic(user.into(), password.into()))
}
