//! `hibernal new` and `hibernal adopt`

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hibernal_base::file::write_atomically;
use hibernal_bundle::read_text;
use toml_edit::{DocumentMut, InlineTable};

use super::carried::{self, File, GO_MODULE, HELPER, MARK};
use super::settings::{DEPLOY, Language, Project, SETTINGS, name_after, parse_name};
use super::{go, tool};
use crate::terminal;

const TEXT_BYTES: u64 = 8 << 20;

/// Start an operator: a project with a CRD, RBAC and a test
#[derive(clap::Args)]
pub struct NewArgs {
    /// The language
    #[arg(long, ignore_case = true)]
    lang: Language,
    /// The operator's name [default: the folder's]
    #[arg(long, value_parser = parse_name)]
    name: Option<String>,
    /// The folder to make
    folder: PathBuf,
}

/// Add the helper library to an existing operator, or update it. A Go operator needs none: see `build --package`
#[derive(clap::Args)]
pub struct AdoptArgs {
    /// The operator's name [default: the folder's]
    #[arg(long, value_parser = parse_name)]
    name: Option<String>,
    /// The folder with its Cargo.toml or go.mod
    #[arg(default_value = ".")]
    folder: PathBuf,
}

/// Makes a project in a folder that is new or empty.
pub fn new(NewArgs { lang, name, folder }: &NewArgs) -> Result<()> {
    let shown = folder.display();
    if folder.exists() {
        let mut entries = folder.read_dir().with_context(|| format!("cannot use {shown} as a folder"))?;
        ensure!(
            entries.all(|entry| entry.is_ok_and(|entry| entry.file_name() == ".git")),
            "{shown} is not empty; choose a new folder, or run `hibernal adopt` for an operator that exists"
        );
    }
    let name = chosen_name(name.as_deref(), &folder.canonicalize().unwrap_or_else(|_| folder.clone()))?;
    let helper = if *lang == Language::Rust { carried::helper(*lang) } else { Vec::new() };
    write(folder, carried::template(*lang, &name).into_iter().chain(helper))?;
    terminal::print(&format!("made the operator {name} in {shown}\nThere, run `hibernal build` and `hibernal push`."))
}

/// Writes the helper and makes it a dependency. Settings and a WasmOperator are written only the first time.
pub fn adopt(AdoptArgs { name, folder }: &AdoptArgs) -> Result<()> {
    let root = folder.canonicalize().with_context(|| format!("cannot open {}", folder.display()))?;
    let first_time = !root.join(SETTINGS).exists();
    let name = first_time.then(|| chosen_name(name.as_deref(), &root)).transpose()?;
    let project = Project::at(&root, name.as_deref())?;
    let helper = root.join(HELPER);
    let is_ours = read_text(&helper.join(MARK.0), TEXT_BYTES).is_ok_and(|text| text.starts_with(MARK.1));
    ensure!(is_ours || !helper.exists(), "{} was not made by hibernal; move it away", helper.display());

    let advice = match project.language {
        Language::Rust => {
            add_crate(&root.join("Cargo.toml"))?;
            "Call hibernal_operator::client() in place of Client::try_default()".to_owned()
        }
        Language::Go => {
            let edits = [format!("-require={GO_MODULE}@v0.0.0"), format!("-replace={GO_MODULE}=./{HELPER}")];
            tool::output(go::command(&root).args(["mod", "edit"]).args(edits))?;
            format!("Add `import _ \"{GO_MODULE}/hibernal\"` to package main, and run `go mod tidy`")
        }
    };
    if is_ours {
        fs::remove_dir_all(&helper).with_context(|| format!("cannot replace {}", helper.display()))?;
    }
    write(&root, carried::helper(project.language))?;
    if !first_time {
        return terminal::print(&format!("updated {}", helper.display()));
    }
    let wanted = [SETTINGS.to_owned(), format!("{DEPLOY}/operator.yaml")];
    let files = carried::template(project.language, &project.name).into_iter();
    write(&root, files.filter(|(path, _)| wanted.contains(path) && !root.join(path).exists()))?;
    terminal::print(&format!(
        "adopted {}\n1. {advice}.\n2. Put its CRDs into {DEPLOY}/, with the rights of the ServiceAccount in {}.\n\
         3. Run `hibernal build`.",
        project.name, wanted[1]
    ))
}

/// Whether the project has a copy of the helper that differs from this program's.
pub fn helper_is_stale(project: &Project) -> bool {
    let same = |(path, text): &File| {
        read_text(&project.root.join(path), TEXT_BYTES).is_ok_and(|found| found.lines().eq(text.lines()))
    };
    project.root.join(HELPER).exists() && !carried::helper(project.language).iter().all(same)
}

fn chosen_name(flag: Option<&str>, folder: &Path) -> Result<String> {
    flag.map_or_else(|| name_after(folder).context("name the operator with --name"), |name| Ok(name.to_owned()))
}

fn add_crate(file: &Path) -> Result<()> {
    let text = read_text(file, TEXT_BYTES)?;
    let mut manifest: DocumentMut = text.parse().with_context(|| format!("cannot read {}", file.display()))?;
    ensure!(manifest.contains_key("package"), "{} has no [package]; adopt the operator's own folder", file.display());
    let dependencies = manifest.entry("dependencies").or_insert_with(toml_edit::table).as_table_like_mut();
    let dependencies = dependencies.with_context(|| format!("{}: dependencies is not a table", file.display()))?;
    if dependencies.get("hibernal-operator").and_then(|known| known.get("path")?.as_str()) == Some(HELPER) {
        return Ok(());
    }
    dependencies.insert("hibernal-operator", toml_edit::value(InlineTable::from_iter([("path", HELPER)])));
    let mut edited = manifest.to_string();
    if text.contains("\r\n") {
        edited = edited.replace("\r\n", "\n").replace('\n', "\r\n");
    }
    let permissions = file.metadata()?.permissions();
    write_atomically(&file.canonicalize()?, edited.as_bytes())?;
    Ok(fs::set_permissions(file, permissions)?)
}

fn write(root: &Path, files: impl IntoIterator<Item = File>) -> Result<()> {
    for (path, text) in files {
        let path = root.join(path);
        let written = fs::create_dir_all(path.parent().unwrap_or(root)).and_then(|()| fs::write(&path, text));
        written.with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}
