//! Generates the sections of docs/reference.md, and checks that the page has them.

use std::fmt::Write;
use std::{env, fs};

use clap::{Arg, ArgAction, Command};
use serde_json::Value;

use crate::repository;

/// Fields that are Kubernetes' own types, which its documentation describes.
const KUBERNETES_TYPES: [&str; 9] =
    ["conditions", "configMap", "downwardAPI", "emptyDir", "env", "envFrom", "projected", "pullSecrets", "secret"];

/// Panics unless the section `title` of the page is `text`. With `UPDATE_REFERENCE` set, makes it so.
pub fn check(title: &str, text: &str) {
    let (path, heading) = (repository().join("docs/reference.md"), format!("\n## {title}\n"));
    let page = fs::read_to_string(&path).expect("the page exists");
    let (before, rest) = page.split_once(&heading).expect("the page has the section");
    let wanted = format!("{before}{heading}{text}{}", rest.find("\n## ").map_or("", |next| &rest[next..]));
    if env::var_os("UPDATE_REFERENCE").is_some() {
        fs::write(path, wanted).expect("the page can be written");
    } else {
        assert!(page == wanted, "the section {title:?} of docs/reference.md is out of date; run `make reference`");
    }
}

/// A program's usage and flags, and those of its subcommands.
pub fn commands(mut program: Command) -> String {
    program.build();
    let mut text = String::new();
    describe(&mut program, true, &mut text);
    text
}

fn describe(command: &mut Command, is_program: bool, text: &mut String) {
    if !is_program {
        let _ = writeln!(text, "\n### `{}`", command.get_bin_name().unwrap_or_default());
    }
    let about = command.get_long_about().or(command.get_about()).map(ToString::to_string).unwrap_or_default();
    let usage = command.render_usage().to_string();
    let usage: Vec<_> = usage.trim_start_matches("Usage:").lines().map(str::trim).collect();
    let _ = writeln!(text, "\n{}.\n\n```text\n{}\n```", about.trim_end_matches('.'), usage.join("\n"));
    let is_listed = |arg: &&Arg| {
        let is_claps = matches!(arg.get_action(), ArgAction::Help | ArgAction::Version);
        !arg.is_hide_set() && !is_claps && (is_program || !arg.is_global_set())
    };
    let rows: String = command.get_arguments().filter(is_listed).map(argument).collect();
    if !rows.is_empty() {
        let _ = write!(text, "\n| Argument | Default | Meaning |\n|---|---|---|\n{rows}");
    }
    for subcommand in command.get_subcommands_mut().filter(|it| !it.is_hide_set() && it.get_name() != "help") {
        describe(subcommand, false, text);
    }
}

fn argument(arg: &Arg) -> String {
    let short = arg.get_short().filter(|_| arg.get_long().is_some()).map(|short| format!("-{short}, "));
    let defaults = arg.get_default_values().iter().filter(|_| arg.get_action().takes_values());
    let defaults =
        defaults.map(|value| if value == env::consts::ARCH { "This machine's".into() } else { code(value.display()) });
    let default: Vec<_> =
        arg.get_env().map(|name| format!("`${}`", name.display())).into_iter().chain(defaults).collect();
    let help = arg.get_long_help().or(arg.get_help()).map(ToString::to_string).unwrap_or_default();
    let choices = arg.get_possible_values().iter().map(|value| code(value.get_name())).collect();
    row(&format!("{}{arg}", short.unwrap_or_default()), &default.join(", "), &help, choices)
}

/// The fields of a CustomResourceDefinition's one version.
pub fn fields(definition: &Value) -> String {
    let mut text = String::from("\n| Field | Default | Meaning |\n|---|---|---|\n");
    list_fields("", &definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"], &mut text);
    text
}

fn list_fields(prefix: &str, schema: &Value, text: &mut String) {
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        let (path, inner) = match field.get("items") {
            Some(items) => (format!("{prefix}{name}[]"), items),
            None => (format!("{prefix}{name}"), field),
        };
        let default = match field.get("default").filter(|default| !default.is_object() && *default != "") {
            Some(default) => code(default.to_string().trim_matches('"')),
            None if schema["required"].as_array().is_some_and(|all| all.contains(&name.as_str().into())) => {
                "Required".into()
            }
            None => String::new(),
        };
        let choices = inner["enum"].as_array().into_iter().flatten().filter_map(Value::as_str).map(code).collect();
        if !prefix.is_empty() {
            text.push_str(&row(&path, &default, field["description"].as_str().unwrap_or_default(), choices));
        }
        if !KUBERNETES_TYPES.contains(&name.as_str()) {
            list_fields(&format!("{path}."), inner, text);
        }
    }
}

fn code(text: impl std::fmt::Display) -> String {
    format!("`{text}`")
}

fn row(name: &str, default: &str, meaning: &str, choices: Vec<String>) -> String {
    let mut meaning = meaning.split_whitespace().collect::<Vec<_>>().join(" ").trim_end_matches('.').to_owned();
    if !choices.is_empty() {
        let _ = write!(meaning, ". One of {}", choices.join(", "));
    }
    format!("| {} |\n", [&code(name), default, &meaning].map(|cell| cell.replace('|', "\\|")).join(" | "))
}
