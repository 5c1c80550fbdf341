//! Lists the files of `operators/` that the CLI carries: the helper libraries, the templates and the Go overlay.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

const FOLDERS: [&str; 6] =
    ["go/hibernal", "go/template", "overlay", "rust/hibernal-operator", "rust/template", "template"];

fn main() -> io::Result<()> {
    let variable = |name| PathBuf::from(env::var_os(name).expect("cargo sets it"));
    let operators = variable("CARGO_MANIFEST_DIR").with_file_name("operators");
    let mut entries = Vec::new();
    for folder in FOLDERS {
        println!("cargo::rerun-if-changed=../operators/{folder}");
        list(&operators, folder, &mut entries)?;
    }
    entries.sort();
    fs::write(variable("OUT_DIR").join("carried.rs"), format!("&[{}]", entries.join(",\n")))
}

fn list(operators: &Path, folder: &str, entries: &mut Vec<String>) -> io::Result<()> {
    for entry in operators.join(folder).read_dir()? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        let path = format!("{folder}/{name}");
        if name.starts_with('.') || name.ends_with('~') || name == "target" {
            continue;
        } else if operators.join(&path).is_dir() {
            list(operators, &path, entries)?;
        } else {
            let file = format!("/../operators/{path}");
            entries.push(format!("({path:?}, include_str!(concat!(env!(\"CARGO_MANIFEST_DIR\"), {file:?})))"));
        }
    }
    Ok(())
}
