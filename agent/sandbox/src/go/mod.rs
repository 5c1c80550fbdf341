//! Rewrites a Go module, before it is compiled, into one that does the same with less machine code.
//!
//! Go keeps its stacks in linear memory, and switches goroutines by returning from every WebAssembly function and
//! later calling each again with the place at which to resume. Compiled as it is written, that scaffolding is about
//! half of the machine code. [`function`] trims it, and [`table`] does away with the function table.
//!
//! The rewrite relies on Go's calling convention, so it is for modules that come straight from a known release's linker.
//! A module that only claims so can confuse itself and nothing else: the result is validated and sandboxed like any other.

mod call;
mod dispatch;
mod function;
mod table;
#[cfg(test)]
mod tests;

use std::ops::RangeInclusive;

use wasm_encoder::{CodeSection, Function, FunctionSection, Module, RawSection, TypeSection};
use wasmparser::{
    ElementItems, ElementKind, ExternalKind, FunctionBody, KnownCustom, Operator, Parser, Payload,
    ProducersSectionReader, ValType,
};

use table::Table;

/// The type of a function with Go's calling convention. It takes the place to start at, and returns 1 to unwind.
const GO_TYPE: u32 = 0;

/// Such a function's locals: the place to start at, and a copy of the stack pointer.
const PLACE: u32 = 0;
const SP: u32 = 1;
/// The global that holds the stack pointer.
const GLOBAL_SP: u32 = 0;

/// The minor releases of Go 1 whose calling convention this was checked against.
const RELEASES: RangeInclusive<u32> = 22..=27;

/// Where the first section's content starts if its size is padded to five bytes. Go's linker pads it, and tools that
/// rewrite modules do not.
const PADDED_START: usize = 8 + 1 + 5;

/// Whether a `producers` section names one of [`RELEASES`] as the compiler.
fn names_known_release(producers: ProducersSectionReader<'_>) -> bool {
    let mut tools = producers.into_iter().flatten().flat_map(|field| field.values.into_iter().flatten());
    let minor = |version: &str| version.strip_prefix("go1.")?.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok();
    tools
        .any(|tool| tool.name == "Go cmd/compile" && minor(tool.version).is_some_and(|minor| RELEASES.contains(&minor)))
}

/// What the rewrite needs to know of a module.
#[derive(Default)]
struct Outline<'a> {
    made_by_go: bool,
    types: Vec<wasmparser::FuncType>,
    imported: u32,
    /// The type of each function that is not imported.
    functions: Vec<u32>,
    bodies: Vec<FunctionBody<'a>>,
    /// The place in the table of the first function, if the table lists just the module's own, in order.
    first_slot: Option<u32>,
}

impl<'a> Outline<'a> {
    fn read(wasm: &'a [u8]) -> Option<Self> {
        let mut outline = Self::default();
        let (_, first) = Parser::new(0).parse_all(wasm).nth(1)?.ok()?.as_section()?;
        (first.start == PADDED_START).then_some(())?;
        for payload in Parser::new(0).parse_all(wasm) {
            match payload.ok()? {
                Payload::CustomSection(section) if let KnownCustom::Producers(producers) = section.as_known() => {
                    outline.made_by_go = names_known_release(producers);
                }
                Payload::TypeSection(types) => {
                    outline.types = types.into_iter_err_on_gc_types().collect::<Result<_, _>>().ok()?;
                }
                Payload::ImportSection(imports) => {
                    for import in imports.into_imports() {
                        matches!(import.ok()?.ty, wasmparser::TypeRef::Func(_)).then_some(())?;
                        outline.imported += 1;
                    }
                }
                Payload::FunctionSection(types) => {
                    outline.functions = types.into_iter().collect::<Result<_, _>>().ok()?
                }
                Payload::ExportSection(exports) => {
                    exports
                        .into_iter()
                        .all(|export| export.is_ok_and(|it| it.kind != ExternalKind::Table))
                        .then_some(())?;
                }
                Payload::ElementSection(segments) if segments.count() == 1 => {
                    outline.first_slot = outline.first_slot(segments.into_iter().next()?.ok()?);
                }
                Payload::CodeSectionEntry(body) => outline.bodies.push(body),
                _ => {}
            }
        }
        let go_type = wasmparser::FuncType::new([ValType::I32], [ValType::I32]);
        let is_whole = outline.bodies.len() == outline.functions.len();
        (outline.made_by_go && is_whole && outline.types.first() == Some(&go_type)).then_some(outline)
    }

    fn first_slot(&self, segment: wasmparser::Element<'_>) -> Option<u32> {
        let (ElementKind::Active { offset_expr, .. }, ElementItems::Functions(listed)) = (segment.kind, segment.items)
        else {
            return None;
        };
        let Operator::I32Const { value } = offset_expr.get_operators_reader().read().ok()? else { return None };
        let own = (self.imported..).take(self.functions.len());
        listed.into_iter().map(Result::ok).eq(own.map(Some)).then_some(value as u32)
    }
}

/// The rewritten module. `None` if it is not as Go's linker makes them, and is to be compiled as it is.
pub(crate) fn rewrite(wasm: &[u8]) -> Option<Vec<u8>> {
    let outline = Outline::read(wasm)?;
    let is_go: Vec<bool> =
        outline.functions.iter().zip(&outline.bodies).map(|(&ty, body)| function::is_go(ty, body)).collect();
    let table = Table {
        first_slot: outline.first_slot?,
        first_function: outline.imported,
        types: &outline.functions,
        own_type: outline.types.len() as u32,
    };
    let (indirect, stand_ins) = (table.entry(), table.functions().collect::<Vec<_>>());
    let copy = indirect + stand_ins.len() as u32;
    let callees = function::Callees { first_function: outline.imported, is_go: &is_go, indirect, copy, fill: copy + 1 };
    let mut code = CodeSection::new();
    for (body, &is_go) in outline.bodies.iter().zip(&is_go) {
        code.raw(&function::rewrite(body, is_go, &callees)?);
    }
    let mut functions = FunctionSection::new();
    for &ty in &outline.functions {
        functions.function(ty);
    }
    for function in stand_ins {
        functions.function(table.own_type);
        code.function(&function);
    }
    for copies in [true, false] {
        let mut function = Function::new([]);
        let mut body = function.instructions();
        body.local_get(0).local_get(1).local_get(2);
        if copies { body.memory_copy(0, 0) } else { body.memory_fill(0) }.end();
        functions.function(table.own_type + 1);
        code.function(&function);
    }

    let mut module = Module::new();
    for payload in Parser::new(0).parse_all(wasm) {
        let payload = payload.ok()?;
        let Some((id, range)) = payload.as_section() else { continue };
        match payload {
            Payload::TypeSection(_) => module.section(&types(&outline.types)?),
            Payload::FunctionSection(_) => module.section(&functions),
            Payload::TableSection(_) | Payload::ElementSection(_) => continue,
            Payload::CodeSectionStart { .. } => module.section(&code),
            _ => module.section(&RawSection { id, data: &wasm[range] }),
        };
    }
    Some(module.finish())
}

/// The module's types, and after them those of the functions which stand in for the table, and for copying and filling.
fn types(known: &[wasmparser::FuncType]) -> Option<TypeSection> {
    let mut section = TypeSection::new();
    for ty in known {
        section.ty().func_type(&ty.clone().try_into().ok()?);
    }
    section.ty().function([wasm_encoder::ValType::I32; 2], [wasm_encoder::ValType::I32]);
    section.ty().function([wasm_encoder::ValType::I32; 3], []);
    Some(section)
}
