//! A project's folder, and its `hibernal-project.yaml`.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use hibernal_bundle::read_text;
use serde::Deserialize;

use crate::bundle::Target;

/// The name of the settings file.
pub const SETTINGS: &str = "hibernal-project.yaml";
/// The folder of manifests, unless the settings name others.
pub const DEPLOY: &str = "deploy";
const SETTINGS_BYTES: u64 = 64 << 10;
/// Past this many files, a project's folder is not looked through for changes.
const MAX_SOURCES: usize = 50_000;

/// A language that has a helper library.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Language {
    /// kube-rs
    Rust,
    /// controller-runtime
    Go,
}

impl Language {
    /// The file that marks a project in this language.
    pub fn manifest(self) -> &'static str {
        match self {
            Self::Rust => "Cargo.toml",
            Self::Go => "go.mod",
        }
    }

    fn all_in(folder: &Path) -> Vec<Self> {
        [Self::Rust, Self::Go].into_iter().filter(|language| folder.join(language.manifest()).is_file()).collect()
    }
}

/// What the settings file may say.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    name: Option<String>,
    lang: Option<Language>,
    /// The Go package, or the Rust binary, that is the operator.
    pub main: Option<String>,
    manifests: Option<Vec<PathBuf>>,
    /// The key that signs the bundle.
    pub key: Option<PathBuf>,
    /// The processors to put native code into the bundle for.
    pub precompile: Option<Vec<Target>>,
}

/// A folder with an operator's source.
#[derive(Clone, Debug)]
pub struct Project {
    /// The folder, as an absolute path.
    pub root: PathBuf,
    /// The name of its module and its bundle.
    pub name: String,
    /// What it is written in.
    pub language: Language,
    /// Its settings.
    pub settings: Settings,
}

impl Project {
    /// The project that `folder` is part of.
    pub fn around(folder: &Path) -> Result<Self> {
        let folder = folder.canonicalize().with_context(|| format!("cannot open {}", folder.display()))?;
        // The helper library's folder looks like a project, and is part of one.
        let is_root = |folder: &&Path| {
            folder.join(SETTINGS).exists()
                || !(folder.ends_with(super::carried::HELPER) || Language::all_in(folder).is_empty())
        };
        let root = folder.ancestors().find(is_root).with_context(|| {
            format!(
                "{} is not in a project: there is no {SETTINGS}, Cargo.toml or go.mod; make one with `hibernal new`",
                folder.display()
            )
        })?;
        Self::at(root, None)
    }

    /// The project whose root is the absolute path `root`. `name` serves if its settings give none.
    pub fn at(root: &Path, name: Option<&str>) -> Result<Self> {
        let file = root.join(SETTINGS);
        let settings = if file.exists() { read(&file)? } else { Settings::default() };
        let name = match settings.name.as_deref().or(name) {
            Some(name) => parse_name(name).map_err(anyhow::Error::msg).with_context(|| file.display().to_string())?,
            None => name_after(root).with_context(|| format!("set `name` in {}", file.display()))?,
        };
        let language = match (settings.lang, &Language::all_in(root)[..]) {
            (Some(language), found) if found.contains(&language) => language,
            (Some(language), _) => bail!("{} has no {}", root.display(), language.manifest()),
            (None, [language]) => *language,
            (None, []) => bail!("{} has neither a Cargo.toml nor a go.mod", root.display()),
            (None, _) => bail!("{} has both a Cargo.toml and a go.mod; set `lang` in {SETTINGS}", root.display()),
        };
        Ok(Self { root: root.to_owned(), name, language, settings })
    }

    /// Where `build` leaves the module.
    pub fn module(&self) -> PathBuf {
        self.root.join(format!("dist/{}.wasm", self.name))
    }

    /// Where `build` leaves the bundle.
    pub fn bundle(&self) -> PathBuf {
        self.module().with_extension("hib")
    }

    /// The key that signs when no other is given. It is made here, so no device knows it.
    pub fn own_key(&self) -> PathBuf {
        self.root.join(".hibernal/project.key")
    }

    /// The folder for this program's own files, which git is told to ignore.
    pub fn scratch(&self) -> Result<PathBuf> {
        let folder = self.root.join(".hibernal");
        let made = fs::create_dir_all(&folder).and_then(|()| fs::write(folder.join(".gitignore"), "*\n"));
        made.with_context(|| format!("cannot write to {}", folder.display()))?;
        Ok(folder)
    }

    /// The manifest files. A folder stands for the YAML and JSON files directly in it, but for a kustomization.
    pub fn manifests(&self) -> Result<Vec<PathBuf>> {
        let usual: Vec<_> = self.root.join(DEPLOY).exists().then(|| DEPLOY.into()).into_iter().collect();
        let mut files = Vec::new();
        for path in self.settings.manifests.as_ref().unwrap_or(&usual).iter().map(|path| self.root.join(path)) {
            if !path.is_dir() {
                files.push(path);
                continue;
            }
            let entries = path.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
            let mut inside: Vec<_> = entries.with_context(|| format!("cannot list {}", path.display()))?;
            inside.retain(|file: &PathBuf| {
                let name = file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
                let (stem, extension) = name.rsplit_once('.').unwrap_or_default();
                matches!(extension, "yaml" | "yml" | "json") && !name.starts_with('.') && stem != "kustomization"
            });
            inside.sort();
            files.extend(inside);
        }
        Ok(files)
    }

    /// Each file that a build may depend on, with its time and size. Hidden files and build output are left out.
    pub fn sources(&self) -> Result<Vec<(PathBuf, SystemTime, u64)>> {
        let (mut folders, mut files) = (vec![self.root.clone()], Vec::new());
        while let Some(folder) = folders.pop() {
            // An editor may remove anything meanwhile.
            for entry in folder.read_dir().into_iter().flatten().flatten() {
                let (path, name) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
                if name.starts_with(['.', '#']) || name.ends_with('~') {
                    continue;
                } else if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    let is_output = folder == self.root && ["dist", "target"].contains(&name.as_str());
                    folders.extend((!is_output && !path.join("CACHEDIR.TAG").exists()).then_some(path));
                } else if let Some(metadata) = path.metadata().ok().filter(fs::Metadata::is_file) {
                    files.push((path, metadata.modified()?, metadata.len()));
                }
            }
            ensure!(files.len() <= MAX_SOURCES, "{} has more than {MAX_SOURCES} files", self.root.display());
        }
        files.sort();
        Ok(files)
    }
}

fn read(file: &Path) -> Result<Settings> {
    match serde_saphyr::from_str::<Option<Settings>>(&read_text(file, SETTINGS_BYTES)?) {
        Ok(settings) => Ok(settings.unwrap_or_default()),
        Err(error) => bail!("{}: {}", file.display(), error.render_with_formatter(&serde_saphyr::UserMessageFormatter)),
    }
}

/// A name that suits a crate, a namespace, a bundle and a label's value.
pub fn parse_name(text: &str) -> Result<String, String> {
    // Cargo's own folders, the helper's crate, and the installer's namespace.
    const TAKEN: [&str; 6] = ["build", "deps", "examples", "incremental", "hibernal-operator", "hibernal-system"];
    let sound = hibernal_base::name::is_label(text) && text.starts_with(|first: char| first.is_ascii_lowercase());
    if !sound {
        Err(format!("{text:?} is not a project's name: use up to 63 of a-z, 0-9 and inner '-', starting with a letter"))
    } else if TAKEN.contains(&text) {
        Err(format!("the name {text:?} is reserved"))
    } else {
        Ok(text.to_owned())
    }
}

/// The name of a project in `folder`: `My_Operator` gives `my-operator`.
pub fn name_after(folder: &Path) -> Result<String> {
    let name = folder.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    parse_name(&name.replace(['_', ' ', '.'], "-")).map_err(anyhow::Error::msg)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn project(files: &[(&str, &[u8])]) -> (tempfile::TempDir, Result<Project>) {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().join("My_Operator");
        for (name, content) in files {
            fs::create_dir_all(root.join(name).parent().unwrap()).unwrap();
            fs::write(root.join(name), content).unwrap();
        }
        let project = Project::around(root.join(files[0].0).parent().unwrap());
        (folder, project)
    }

    #[test]
    fn settings_read_the_same_however_they_were_saved() {
        let text = "name: shed\r\nprecompile: [arm64]\r\n";
        let wide: Vec<u8> = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        for saved in [text.as_bytes(), format!("\u{feff}---\n{text}").as_bytes(), &wide] {
            let found = project(&[("hibernal-helper/go.mod", b""), ("go.mod", b""), (SETTINGS, saved)]).1.unwrap();
            assert_eq!((found.name.as_str(), found.settings.precompile), ("shed", Some(vec![Target::Aarch64])));
        }
        for empty in ["", "# nothing\n"] {
            assert_eq!(project(&[("Cargo.toml", b""), (SETTINGS, empty.as_bytes())]).1.unwrap().name, "my-operator");
        }
    }

    #[test]
    fn a_wrong_setting_is_named() {
        for (text, cause) in [
            ("precompiled: [aarch64]", "precompiled"),
            ("precompile: [riscv]", "riscv"),
            ("name: ../up", "not a project's name"),
            ("lang: rust", "has no Cargo.toml"),
        ] {
            let error = format!("{:#}", project(&[("go.mod", b""), (SETTINGS, text.as_bytes())]).1.unwrap_err());
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn manifests_and_sources_leave_out_what_tools_drop_in_the_folder() {
        let names = "go.mod deploy/b.YML deploy/a.yaml deploy/._a.yaml deploy/a.yaml~ deploy/kustomization.yaml \
                     dist/x.wasm .git/index out/CACHEDIR.TAG";
        let files: Vec<_> = names.split(' ').map(|name| (name, &b""[..])).collect();
        let (_folder, found) = project(&files);
        let found = found.unwrap();
        assert_eq!(found.manifests().unwrap(), ["deploy/a.yaml", "deploy/b.YML"].map(|name| found.root.join(name)));
        assert_eq!(found.sources().unwrap().len(), 4);
    }
}
