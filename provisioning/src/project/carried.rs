//! The helper libraries, the templates and the Go overlay. They are in no registry, so this program carries them.

use toml_edit::{DocumentMut, InlineTable, Item, TableLike, Value};

use super::settings::Language;

/// A project's folder for the helper library.
pub const HELPER: &str = "hibernal-helper";
/// The file that marks [`HELPER`] as this program's to replace, and how it starts.
pub const MARK: (&str, &str) = ("README.md", "`hibernal adopt` replaces this folder");
/// The Go helper's module.
pub const GO_MODULE: &str = "hibernal.dev/operators/go";
/// That module's `go.mod`.
pub const GO_MOD: &str = include_str!("../../../operators/go/go.mod");

const GO_SUM: &str = include_str!("../../../operators/go/go.sum");
const WORKSPACE: &str = include_str!("../../../Cargo.toml");
const LOCK: &str = include_str!("../../../Cargo.lock");
/// Each file's path below `operators/`, and its text.
const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/carried.rs"));
/// The project's name in the templates.
const PLACEHOLDER: &str = "my-operator";
const RUST_HELPER_NOTE: &str =
    " `hibernal-helper/` is a library that makes the\nclient; commit it, and update it with `hibernal adopt`.";

/// A file's path in a project, and its text.
pub type File = (String, String);

/// The files below `folder` of `operators/`, by their paths from there.
pub fn under(folder: &'static str) -> impl Iterator<Item = File> {
    FILES.iter().filter_map(move |(path, text)| Some((path.strip_prefix(folder)?.to_owned(), (*text).to_owned())))
}

/// The helper library, as a package that needs nothing else from this repository.
pub fn helper(language: Language) -> Vec<File> {
    let mut files: Vec<File> = match language {
        Language::Rust => under("rust/hibernal-operator/")
            .filter(|(path, _)| !path.starts_with("tests/"))
            .map(|(path, text)| if path == "Cargo.toml" { (path, standalone(&text, WORKSPACE)) } else { (path, text) })
            .collect(),
        Language::Go => under("go/hibernal/")
            .filter(|(path, _)| !path.ends_with("_test.go"))
            .map(|(path, text)| (format!("hibernal/{path}"), text))
            .chain([("go.mod".into(), GO_MOD.into()), ("go.sum".into(), GO_SUM.into())])
            .collect(),
    };
    let about = format!("{}, so do not edit it. It is Hibernal's helper library, under Apache-2.0.\n", MARK.1);
    files.push((MARK.0.into(), about));
    files.into_iter().map(|(path, text)| (format!("{HELPER}/{path}"), text)).collect()
}

/// A new project, without the helper. Its libraries are locked to the versions that Hibernal is tested with.
pub fn template(language: Language, name: &str) -> Vec<File> {
    let (own, test, run, about_helper) = match language {
        Language::Rust => ("rust/template/", "cargo test", "cargo run", RUST_HELPER_NOTE),
        Language::Go => ("go/template/", "go test", "go run .", ""),
    };
    let fill = |(path, text): File| {
        let text = text.replace("HELPER-NOTE", about_helper);
        let path = if path == "gitignore" { ".gitignore" } else { path.trim_end_matches(".in") };
        (path.to_owned(), text.replace("TEST-COMMAND", test).replace("RUN-COMMAND", run).replace(PLACEHOLDER, name))
    };
    let files = under("template/").chain(under(own)).filter(|(path, _)| path != "Cargo.toml").map(fill);
    let locks = match language {
        Language::Rust => vec![("Cargo.lock".into(), registry_packages(LOCK))],
        Language::Go => {
            let own = GO_MOD.replacen(GO_MODULE, &format!("example.com/{name}"), 1);
            vec![("go.mod".into(), own), ("go.sum".into(), GO_SUM.into())]
        }
    };
    files.chain(locks).collect()
}

/// The lock file without this repository's own crates. Cargo drops the others that a project does not use.
fn registry_packages(lock: &str) -> String {
    let mut lock: DocumentMut = lock.parse().expect("cargo has read it");
    lock["package"].as_array_of_tables_mut().expect("it has packages").retain(|package| package.contains_key("source"));
    lock.to_string()
}

/// A member's manifest with all that it inherits from `workspace` written out, and without what only its tests need.
fn standalone(member: &str, workspace: &str) -> String {
    let [mut member, workspace] = [member, workspace].map(|text| text.parse::<DocumentMut>().expect("cargo read it"));
    let workspace = &workspace["workspace"];
    member.remove("lints");
    inherit(member.get_mut("package"), &workspace["package"]);
    let settle = |section: &mut dyn TableLike| {
        section.remove("dev-dependencies");
        inherit(section.get_mut("dependencies"), &workspace["dependencies"]);
    };
    settle(member.as_table_mut());
    if let Some(targets) = member.get_mut("target").and_then(Item::as_table_mut) {
        targets.iter_mut().filter_map(|(_, target)| target.as_table_like_mut()).for_each(settle);
    }
    member.to_string()
}

fn inherit(table: Option<&mut Item>, shared: &Item) {
    for (mut key, item) in table.and_then(Item::as_table_like_mut).into_iter().flat_map(TableLike::iter_mut) {
        let Some(own) = item.as_table_like().filter(|own| own.contains_key("workspace")) else { continue };
        let mut value = shared[key.get()].as_value().expect("the workspace defines it").clone();
        for (name, extra) in own.iter().filter(|(name, _)| *name != "workspace") {
            if let Some(version) = value.as_str() {
                value = InlineTable::from_iter([("version", version)]).into();
            }
            let (fields, extra) = (value.as_inline_table_mut().expect("a dependency"), extra.as_value());
            match (fields.get_mut(name), extra.expect("a dependency's field")) {
                (Some(Value::Array(features)), Value::Array(more)) => features.extend(more.iter().cloned()),
                (_, extra) => drop(fields.insert(name, extra.clone())),
            }
            fields.fmt();
        }
        key.leaf_decor_mut().set_suffix(" ");
        *item = Item::Value(value);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inherited_fields_are_written_out() {
        let workspace = "[workspace.package]\nedition = '2024'\n[workspace.dependencies]\n\
                         a = '1'\nb = { version = '2', features = ['x'] }";
        let member = "[package]\nedition.workspace = true\n[lints]\nworkspace = true\n\
                      [dependencies]\na = { workspace = true, optional = true }\n[dev-dependencies]\nc.workspace = true\n\
                      [target.t.dependencies]\nb = { workspace = true, features = ['y'] }\n";
        let expected = "[package]\nedition = '2024'\n[dependencies]\na = { version = \"1\", optional = true }\n\
                        [target.t.dependencies]\nb = { version = '2', features = ['x','y'] }\n";
        assert_eq!(standalone(member, workspace), expected);
    }

    #[test]
    fn a_new_project_refers_to_nothing_outside_it() {
        for language in [Language::Rust, Language::Go] {
            for (path, text) in template(language, "shed").into_iter().chain(helper(language)) {
                assert!(!text.contains(PLACEHOLDER) && !text.contains("-COMMAND") && !text.contains("-NOTE"), "{path}");
                assert!(!path.ends_with(".toml") || !(text.contains("../") || text.contains("workspace =")), "{path}");
            }
        }
    }
}
