use bytes::Bytes;
use fastrand::Rng;
use http::{Method, StatusCode};
use serde_json::json;

use super::{
    event::{Encoding, Event},
    frames::{Framer, MAX_FRAME_BYTES, Piece},
    position::Position,
    protobuf::{self, delimited},
    query::Query,
};
use crate::{Activity, Timing, request::Head, status::Status};

const ENCODINGS: [Encoding; 2] = [Encoding::Json, Encoding::Protobuf];

/// An event whose other fields look as much like the ones that matter as they can.
fn encode(encoding: Encoding, kind: &str, version: &str, rng: &mut Rng) -> Vec<u8> {
    let decoy = "\"resourceVersion\":\"7\",\n\\k8s\0é".repeat(rng.usize(..200));
    match encoding {
        Encoding::Json => {
            let metadata = json!({"annotations": {"resourceVersion": decoy}, "resourceVersion": version});
            let object = json!({"code": [decoy], "metadata": metadata, "spec": {"metadata": {"resourceVersion": "9"}}});
            format!("{}\n", json!({"type": kind, "object": object})).into_bytes()
        }
        Encoding::Protobuf => {
            let metadata = [delimited(1, decoy.as_bytes()), vec![7 << 3, 0x81, 1], delimited(6, version.as_bytes())];
            protobuf::frame(kind, "ConfigMap", &[delimited(6, b"9"), delimited(1, &metadata.concat())].concat())
        }
    }
}

/// Feeds `stream` to a framer in pieces of random sizes.
fn cut_up(encoding: Encoding, stream: &[u8], rng: &mut Rng) -> Vec<Piece> {
    let (mut framer, mut rest, mut pieces) = (Framer::new(Some(encoding)), Bytes::copy_from_slice(stream), Vec::new());
    while !rest.is_empty() {
        let most = rng.choice([1, 5, 300, 16384]).unwrap();
        let mut input = rest.split_to(rng.usize(0..=most).min(rest.len()));
        pieces.extend(std::iter::from_fn(|| framer.next(&mut input)));
        assert!(input.is_empty());
    }
    pieces.extend(framer.remainder());
    pieces
}

fn joined(pieces: &[Piece]) -> Vec<u8> {
    pieces.iter().flat_map(|(Piece::Frame(bytes) | Piece::Opaque(bytes))| bytes).copied().collect()
}

#[test]
fn events_are_found_and_read_however_the_stream_is_cut() {
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        let encoding = rng.choice(ENCODINGS).unwrap();
        let versions: Vec<_> = (0..rng.usize(..12)).map(|_| rng.u64(1..).to_string()).collect();
        let (mut frames, mut events) = (Vec::new(), Vec::new());
        for version in &versions {
            let (kind, event) = match rng.u8(..5) {
                0 => ("ADDED", Event::Added { version }),
                1 => ("MODIFIED", Event::Changed { version }),
                2 => ("DELETED", Event::Changed { version }),
                3 => ("BOOKMARK", Event::Bookmark { version, ends_list: false }),
                _ => ("NOVEL", Event::Unreadable),
            };
            frames.push(encode(encoding, kind, version, &mut rng));
            events.push(event);
        }
        let expected: Vec<_> = frames.iter().map(|frame| Piece::Frame(frame.clone().into())).collect();
        assert_eq!(cut_up(encoding, &frames.concat(), &mut rng), expected, "seed {seed}");
        assert_eq!(frames.iter().map(|frame| encoding.peek(frame)).collect::<Vec<_>>(), events, "seed {seed}");
    }
}

#[test]
fn damaged_streams_pass_through_byte_for_byte() {
    for seed in 0..2000 {
        let mut rng = Rng::with_seed(seed);
        let encoding = rng.choice(ENCODINGS).unwrap();
        let mut stream = [encode(encoding, "ADDED", "5", &mut rng), encode(encoding, "ERROR", "6", &mut rng)].concat();
        for _ in 0..rng.usize(1..8) {
            let reach = rng.choice([48, stream.len()]).unwrap();
            stream[rng.usize(..reach)] = rng.u8(..);
        }
        stream.truncate(rng.usize(1..=stream.len() * 2));
        let pieces = cut_up(encoding, &stream, &mut rng);
        assert_eq!(joined(&pieces), stream, "seed {seed}");
        for Piece::Frame(bytes) | Piece::Opaque(bytes) in pieces {
            encoding.peek(&bytes);
        }
    }
}

#[test]
fn part_of_an_event_is_never_read_as_one() {
    for encoding in ENCODINGS {
        let frame = encode(encoding, "ADDED", "5", &mut Rng::with_seed(1));
        for length in 0..frame.len() - 1 {
            assert_eq!(encoding.peek(&frame[..length]), Event::Unreadable, "{encoding:?} cut at {length}");
        }
    }
}

#[test]
fn an_oversized_event_is_passed_on_instead_of_gathered() {
    for encoding in ENCODINGS {
        let stream = vec![0xff; MAX_FRAME_BYTES + 100_000];
        let pieces = cut_up(encoding, &stream, &mut Rng::with_seed(1));
        assert!(joined(&pieces) == stream);
        assert!(pieces.iter().all(|it| matches!(it, Piece::Opaque(bytes) if bytes.len() <= MAX_FRAME_BYTES + 16384)));
    }
}

#[test]
fn deep_nesting_does_not_hide_a_version() {
    let spec = "[".repeat(100_000) + &"]".repeat(100_000);
    let frame = format!(r#"{{"type":"ADDED","object":{{"spec":{spec},"metadata":{{"resourceVersion":"4"}}}}}}"#);
    assert_eq!(Encoding::Json.peek(frame.as_bytes()), Event::Added { version: "4" });
}

#[test]
fn the_gateways_own_error_events_read_back() {
    for encoding in ENCODINGS {
        let frame = encoding.error_frame(&Status::new(StatusCode::GONE, "x".repeat(300)));
        assert_eq!(cut_up(encoding, &frame, &mut Rng::with_seed(1)), [Piece::Frame(frame.clone().into())]);
        assert_eq!(encoding.peek(&frame), Event::Error { code: 410 });
    }
}

#[test]
fn only_ordered_events_give_a_version_to_resume_from() {
    use Position::{Listing, Unknown, Unordered};
    let at = |version: &str| Position::At(version.into());
    let version = "8";
    for (mut position, event, expected) in [
        (at("3"), Event::Added { version }, at("8")),
        (at("3"), Event::Bookmark { version, ends_list: false }, at("8")),
        (at("3"), Event::Changed { version: "" }, Unknown),
        (at("3"), Event::Error { code: 429 }, at("3")),
        (at("3"), Event::Unreadable, Unknown),
        (Unknown, Event::Added { version }, at("8")),
        (Unordered, Event::Added { version }, Unordered),
        (Unordered, Event::Unreadable, Unordered),
        (Unordered, Event::Changed { version }, at("8")),
        (Unordered, Event::Bookmark { version, ends_list: false }, at("8")),
        (Listing, Event::Changed { version }, Listing),
        (Listing, Event::Bookmark { version, ends_list: false }, Listing),
        (Listing, Event::Bookmark { version, ends_list: true }, at("8")),
    ] {
        let before = position.clone();
        position.advance(&event);
        assert_eq!(position, expected, "{before:?} then {event:?}");
    }
}

fn query(target: &str) -> Result<Option<Query>, Status> {
    Query::of(&Head { method: Method::GET, target: target.into(), headers: Box::default(), is_election: false })
}

#[test]
fn watches_are_recognised_as_the_api_server_does() {
    for (target, expected) in [
        ("/api/v1/pods?watch=true", true),
        ("/api/v1/pods?watch", true),
        ("/api/v1/pods?%77atch=no", true),
        ("/api/v1/namespaces?watch=1", true),
        ("/apis/apps/v1/namespaces/a/deployments/?watch=1", true),
        ("/api/v1/watch/namespaces/a/pods/b", true),
        ("/apis/apps/v1/%77atch%2Fdeployments?watch=0", true),
        ("/api/v1/pods", false),
        ("/api/v1/pods?watch=FALSE&watch=1", false),
        ("/api/v1/pods?watch=0", false),
        ("/api/v1/namespaces/watch", false),
        ("/api/v1/namespaces/a/status?watch=1", false),
        ("/api/v1/namespaces/a/pods/b/proxy?watch=1", false),
        ("/healthz?watch=1", false),
    ] {
        assert_eq!(query(target).unwrap().is_some(), expected, "{target}");
    }
}

#[test]
fn only_a_watch_from_a_version_is_upkeep() {
    for (parameters, expected) in [
        ("resourceVersion=5", Activity::Upkeep),
        ("resourceVersion=0", Activity::Work),
        ("", Activity::Work),
        ("resourceVersion=5&sendInitialEvents=true", Activity::Work),
    ] {
        assert_eq!(query(&format!("/api/v1/pods?watch=1&{parameters}")).unwrap().unwrap().activity(), expected);
    }
}

#[test]
fn a_later_leg_keeps_the_selectors_and_replaces_the_start() {
    let start = "sendInitialEvents=true&resourceVersionMatch=NotOlderThan&resourceVersion=2";
    let query = query(&format!("/api/v1/pods?watch=1&labelSelector=a%3Db&{start}&timeoutSeconds=18446744073709551615"));
    assert_eq!(
        query.unwrap().unwrap().later_leg(&Timing::default(), "9&x").target,
        "/api/v1/pods?labelSelector=a%3Db&watch=true&timeoutSeconds=295&allowWatchBookmarks=true&resourceVersion=9%26x"
    );
}
