use std::path::Path;
use std::process::Command;
use std::sync::{Arc, LazyLock};
use std::task::Waker;

use hibernal_net::Network;
use parking_lot::Mutex;

use super::rewrite;
use crate::*;

fn go(verb: &str, args: &[&str], env: &[(&str, &str)]) -> Vec<u8> {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/go/fixture/main.go");
    let output = Command::new("go").arg(verb).args(args).arg(source).envs(env.iter().copied()).output().expect("go");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stderr
}

static MODULE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let out = tempfile::NamedTempFile::new().unwrap();
    go("build", &["-trimpath", "-o", out.path().to_str().unwrap()], &[("GOOS", "wasip1"), ("GOARCH", "wasm")]);
    std::fs::read(out.path()).unwrap()
});

/// What the module prints, and the size of its compiled code.
fn run(wasm: &[u8]) -> (String, u64) {
    let folder = tempfile::tempdir().unwrap();
    let (path, runtime) = (folder.path().join("module.wasm"), Runtime::new(folder.path().into()).unwrap());
    std::fs::write(&path, wasm).unwrap();
    let digest = module_digest(&path).unwrap();
    compile(&path, None, Target::NATIVE, &runtime.entry(digest)).unwrap();
    let program = runtime.load(digest, Loading { spill: false, read_ahead: false, cramped: false }).unwrap();
    let printed = Arc::new(Mutex::new(Vec::new()));
    let launch = Launch {
        args: vec!["fixture".into()],
        env: Vec::new(),
        files: Files::new(FileTree::default(), Scratch::new(0)),
        network: Network::new(drop),
        output: Arc::new({
            let printed = printed.clone();
            move |bytes| printed.lock().extend(bytes)
        }),
        memory_limit: 64 << 20,
    };
    let mut guest = Guest::new(Arc::new(program), launch);
    let end = std::iter::repeat_with(|| guest.step(Waker::noop())).find(|step| matches!(step, Step::Ended(_)));
    let printed = String::from_utf8(printed.lock().clone()).unwrap();
    assert_eq!(end, Some(Step::Ended(End::Exited(0))), "{printed}");
    (printed, runtime.entry(digest).metadata().unwrap().len())
}

/// The module as if a release of Go that is not known had made it.
fn from_unknown_release() -> Vec<u8> {
    const TOOL: &[u8] = b"Go cmd/compile";
    let mut wasm = MODULE.clone();
    let version = wasm.windows(TOOL.len()).rposition(|window| window == TOOL).unwrap() + TOOL.len() + 1;
    wasm[version..][..6].copy_from_slice(b"go1.99");
    wasm
}

#[test]
fn a_rewritten_program_does_what_the_native_one_does_with_less_code() {
    let native = String::from_utf8(go("run", &[], &[("CGO_ENABLED", "0")])).unwrap();
    let ((rewritten, smaller), (plain, larger)) = (run(&MODULE), run(&from_unknown_release()));
    assert_eq!((&rewritten, &plain), (&native, &native));
    assert!(native.lines().count() == 3 && smaller < larger * 9 / 10, "{smaller} against {larger} bytes");
}

#[test]
fn only_what_comes_straight_from_a_known_linker_is_rewritten() {
    let once = rewrite(&MODULE).expect("this release of Go is known");
    for other in [once, from_unknown_release(), wat::parse_str("(module (func))").unwrap()] {
        assert!(rewrite(&other).is_none());
    }
}

#[test]
fn seeded_damage_never_makes_the_rewrite_panic() {
    let sections = wasmparser::Parser::new(0).parse_all(&MODULE).map(Result::unwrap);
    let bodies = sections.filter_map(|payload| match payload {
        wasmparser::Payload::CodeSectionEntry(body) if body.as_bytes().len() < 600 => Some(body.as_bytes()),
        _ => None,
    });
    let (mut rng, mut rewritten) = (fastrand::Rng::with_seed(1), 0);
    let callees = super::function::Callees { first_function: 0, is_go: &[true; 5000], indirect: 0, copy: 0, fill: 0 };
    for body in bodies.flat_map(|body| [body; 4]) {
        let mut bytes = body.to_vec();
        let reach = [60, 600][rng.usize(..2)];
        let at = rng.usize(..bytes.len().min(reach));
        bytes[at] = [rng.u8(..), rng.u8(..16)][rng.usize(..2)];
        let body = wasmparser::FunctionBody::new(wasmparser::BinaryReader::new(&bytes, 0));
        rewritten += usize::from(super::function::rewrite(&body, super::function::is_go(0, &body), &callees).is_some());
    }
    assert!(rewritten > 100);
}
