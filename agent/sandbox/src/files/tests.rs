use std::fs;

use super::*;

const CREATE: Access = Access { create: true, exclusive: false, truncate: true, write: true, folder: false };

fn tree(content: &'static str) -> FileTree {
    let mut tree = FileTree::default();
    tree.add_file("/opt/app/config", content).unwrap();
    tree.add_folder("/opt/empty/").unwrap();
    tree
}

fn names(files: &Files, folder: &str) -> Vec<String> {
    let listed = files.find(&files.root(), folder).and_then(|folder| files.list(&folder));
    listed.into_iter().flatten().map(|listed| listed.name).collect()
}

fn write(files: &Files, path: &str, bytes: &[u8]) -> Result<Node, FileError> {
    files.open(&files.root(), path, CREATE).and_then(|node| node.write(None, bytes).map(|_| node))
}

#[test]
fn paths_resolve_inside_the_tree_only() {
    let files = Files::new(tree("one"), Scratch::new(0));
    let size = |path| files.find(&files.root(), path).map(|node| node.size());
    assert_eq!(size("opt//./empty/../app/config"), Ok(3));
    assert_eq!(size("etc/passwd"), Err(FileError::NotFound));
    assert_eq!(size("usr/share/zoneinfo/../../../etc/passwd"), Err(FileError::NotFound));
    assert_eq!(size("opt/../../etc/passwd"), Err(FileError::Escapes));
    assert_eq!(names(&files, "opt"), ["app", "empty"]);
}

#[test]
fn files_and_folders_cannot_replace_each_other() {
    assert_eq!(tree("").add_file("/opt/app", ""), Err(FileError::Exists));
    assert_eq!(tree("").add_file("/opt/app/config/more", ""), Err(FileError::NotFolder));
}

#[test]
fn an_open_file_keeps_its_content_and_a_new_one_sees_the_change() {
    let files = Files::new(tree("one"), Scratch::new(0));
    let open = files.find(&files.root(), "opt/app/config").unwrap();
    files.replace(tree("two"));
    assert_eq!(open.read(1, usize::MAX).unwrap(), "ne");
    assert_eq!(files.read("/opt/app/config", 2).unwrap(), "tw");
    assert_eq!(open.read(u64::MAX, 1).unwrap(), "");
}

#[test]
fn only_the_scratch_folder_can_be_changed_and_a_mount_in_it_cannot() {
    let mut given = tree("");
    given.add_file("/tmp/certs/tls.crt", "given").unwrap();
    let files = Files::new(given, Scratch::new(100));
    let root = files.root();
    write(&files, "tmp/own", b"mine").unwrap();
    for path in ["new", "opt/app/config", "opt/empty/new", "tmp/certs/tls.crt", "tmp/certs/new"] {
        assert_eq!(write(&files, path, b"x").err(), Some(FileError::ReadOnly), "{path}");
        assert_eq!(files.rename((&root, "tmp/own"), (&root, path)), Err(FileError::ReadOnly), "{path}");
    }
    assert_eq!(files.remove(&root, "tmp", true), Err(FileError::ReadOnly));
    assert_eq!(files.find(&root, "tmp/own").unwrap().write(None, b"x"), Err(FileError::NotWritable));
    assert_eq!(names(&files, "tmp"), ["certs", "own"]);
}

#[test]
fn the_quota_counts_a_file_until_it_is_deleted_and_closed() {
    let files = Files::new(FileTree::default(), Scratch::new(10));
    let open = write(&files, "tmp/a", &[1; 8]).unwrap();
    for offset in [8, 1 << 40, u64::MAX] {
        assert_eq!(open.write(Some(offset), &[1; 3]), Err(FileError::Full));
    }
    files.remove(&files.root(), "tmp/a", false).unwrap();
    assert_eq!(write(&files, "tmp/b", &[1; 3]).err(), Some(FileError::Full));
    drop(open);
    write(&files, "tmp/b", &[1; 10]).unwrap();
    let created = (0..2000).take_while(|index| write(&files, &format!("tmp/{index}"), &[]).is_ok()).count();
    assert_eq!(created, 1023);
}

#[test]
fn the_scratch_folder_behaves_as_a_real_one() {
    const PATHS: [&str; 8] = ["a", "b", "a.x", "a/a", "a/b", "b/a", "a/a/a", "b/a/a"];
    for seed in 0..20 {
        let (files, real) = (Files::new(FileTree::default(), Scratch::new(1 << 20)), tempfile::tempdir().unwrap());
        let (mut rng, tmp) = (fastrand::Rng::with_seed(seed), files.find(&files.root(), "tmp").unwrap());
        for step in 0..100 {
            let (one, other) = (rng.choice(PATHS).unwrap(), rng.choice(PATHS).unwrap());
            let (at, text) = (real.path().join(one), step.to_string());
            let (ours, theirs) = match rng.u8(..5) {
                0 => (files.create_folder(&tmp, one), fs::create_dir(at)),
                1 => (write(&files, &format!("tmp/{one}"), text.as_bytes()).map(drop), fs::write(at, &text)),
                2 => (files.remove(&tmp, one, false), fs::remove_file(at)),
                3 => (files.remove(&tmp, one, true), fs::remove_dir(at)),
                _ => (files.rename((&tmp, one), (&tmp, other)), fs::rename(at, real.path().join(other))),
            };
            assert_eq!(ours.is_ok(), theirs.is_ok(), "seed {seed}, step {step}: {ours:?}, {theirs:?}");
            for path in PATHS {
                let (own, at) = (format!("tmp/{path}"), real.path().join(path));
                assert_eq!(files.read(&own, 10).ok().map(Vec::from), fs::read(&at).ok(), "seed {seed}");
                assert_eq!(names(&files, &own).len(), fs::read_dir(at).map_or(0, Iterator::count), "seed {seed}");
            }
        }
    }
}

#[test]
fn only_a_file_that_changes_gets_a_new_time() {
    let with_other = |content| {
        let mut tree = tree(content);
        tree.add_file("/etc/other", "same").map(|()| tree).unwrap()
    };
    let files = Files::new(with_other("one"), Scratch::new(0));
    let times = || ["opt/app/config", "etc/other"].map(|path| files.find(&files.root(), path).unwrap().modified());
    let before = times();
    files.replace(with_other("two"));
    assert!(times()[0] > before[0] && times()[1] == before[1]);
}

#[test]
fn further_scratch_folders_can_be_written_and_share_the_quota() {
    let mut scratch = Scratch::new(10);
    ["/var/cache/app", "/opt/app/data", "/tmp/a/b"].iter().for_each(|root| scratch.add_root(root).unwrap());
    let files = Files::new(tree(""), scratch);
    write(&files, "var/cache/app/one", &[1; 6]).unwrap();
    write(&files, "tmp/a/beside", &[]).unwrap();
    assert_eq!(write(&files, "opt/app/data/two", &[1; 6]).err(), Some(FileError::Full));
    assert_eq!(write(&files, "var/cache/beside", &[]).err(), Some(FileError::ReadOnly));
    assert_eq!(files.remove(&files.root(), "tmp/a/b", true), Err(FileError::ReadOnly));
    assert_eq!([names(&files, "var"), names(&files, "opt/app")], [vec!["cache"], vec!["config", "data"]]);
}
