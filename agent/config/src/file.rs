//! Finding, reading and writing the file.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::{Config, Error, FILE, FORMAT};

/// The largest file, in bytes.
pub(crate) const SIZE: u64 = 256 << 10;
const DEPTH: usize = 8;
/// In characters. Every secret is longer, also with a piece missing.
const SHORTEST_SECRET: usize = 24;

fn refuse(path: &Path, problem: String) -> Error {
    Error::BadFile { path: path.into(), problem: mask(&problem) }
}

/// Hides whatever looks like a key or a token. A damaged line can put one where a message quotes it.
fn mask(text: &str) -> String {
    let is_base64 = |c: char| c.is_ascii_alphanumeric() || "+/=".contains(c);
    let hide = |piece: &str| match piece.trim_start_matches(is_base64) {
        rest if piece.len() - rest.len() >= SHORTEST_SECRET => format!("...{rest}"),
        _ => piece.to_owned(),
    };
    text.split_inclusive(|c| !is_base64(c)).map(hide).collect()
}

/// The configuration file in `dir`, under any name that Windows or macOS may have given it.
pub fn find(dir: &Path) -> Result<Option<PathBuf>, Error> {
    let mut found = Vec::new();
    for entry in fs::read_dir(dir).map_err(Error::file("list", dir))? {
        let name = entry.map_err(Error::file("list", dir))?.file_name().to_string_lossy().into_owned();
        let lower = name.to_lowercase();
        let mut parts = lower.split('.').peekable();
        let named = parts.next() == Some("hibernal") && parts.peek().is_some();
        if named && parts.all(|extension| matches!(extension, "yaml" | "yml" | "txt")) {
            found.push(name);
        }
    }
    found.sort();
    match &found[..] {
        [] => Ok(None),
        [name] => Ok(Some(dir.join(name))),
        _ => Err(refuse(dir, format!("{} could each be the configuration; keep only {FILE}", found.join(" and ")))),
    }
}

impl Config {
    /// Reads and checks the file that a device boots with.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let config = Self::read_settings(path)?;
        let missing = if config.join.is_some() && config.seed.is_none() {
            "seed: a device needs its cluster's token in order to join"
        } else if config.wireguard.as_ref().is_some_and(|tunnel| tunnel.private_key.is_none()) {
            "wireguard.privateKey: the device needs a key"
        } else {
            return Ok(config);
        };
        Err(refuse(path, format!("{missing}; `hibernal configure` adds it")))
    }

    /// Reads and checks a file whose secrets the CLI has yet to add.
    pub fn read_settings(path: &Path) -> Result<Self, Error> {
        Self::parse(&hibernal_bundle::read_text(path, SIZE)?).map_err(|problem| refuse(path, problem))
    }

    fn parse(text: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Header {
            format: Option<u32>,
        }

        if text.starts_with("{\\rtf") {
            return Err("this is rich text; save it as plain text".into());
        }
        if text.split(['\n', '\r']).map(str::trim).all(|line| line.is_empty() || line.starts_with('#')) {
            return Err("the file has no settings; it needs at least a line such as `name: shed`".into());
        }
        // A later format may have fields that this one lacks, so its number is the better explanation.
        if let Ok(Header { format: Some(format) }) = from_yaml(text)
            && format != FORMAT
        {
            return Err(format!("format: this program reads format {FORMAT}, not {format}; use a matching release"));
        }
        let mut config: Self = from_yaml(text).map_err(|problem| odd_indentation(text).unwrap_or(problem))?;
        if let Some(tunnel) = config.wireguard.as_mut().filter(|tunnel| tunnel.peer.allowed_ips.is_empty()) {
            tunnel.peer.allowed_ips.push(tunnel.address.trunc());
        }
        config.check()?;
        Ok(config)
    }

    /// The file's text.
    pub fn to_yaml(&self) -> String {
        serde_saphyr::to_string(self).expect("strings, lists and maps serialize")
    }
}

/// Explains white space that looks right and is not. The parser would blame a neighbouring line.
fn odd_indentation(text: &str) -> Option<String> {
    let is_odd = |line: &str| {
        let is_setting = !line.trim().is_empty() && !line.trim().starts_with('#');
        is_setting && line.trim_start_matches(' ').starts_with(char::is_whitespace)
    };
    let line = text.lines().position(is_odd)? + 1;
    Some(format!("line {line} is indented with a tab or a no-break space; use plain spaces"))
}

fn from_yaml<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    let mut options = serde_saphyr::Options::default();
    options.budget.get_or_insert_default().max_depth = DEPTH;
    // A snippet could show a key.
    options.with_snippet = false;
    serde_saphyr::from_str_with_options(text, options)
        .map_err(|error| error.render_with_formatter(&serde_saphyr::UserMessageFormatter))
}
