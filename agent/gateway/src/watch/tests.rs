use bytes::Bytes;
use fastrand::Rng;
use http::{Method, StatusCode};
use serde_json::json;

use super::{
    event::{Encoding, Event},
    frames::{Framer, Piece},
    position::Position,
    protobuf::{self, delimited},
    query::Query,
};
use crate::{Activity, Timing, buffers::GUEST_BYTES, request::Head, status::Status};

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
    let (mut framer, mut rest, mut pieces) =
        (Framer::new(Some(encoding), Default::default()), Bytes::copy_from_slice(stream), Vec::new());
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

/// The first byte of an input picks the encoding and the cuts.
#[test]
fn fuzz_watch_framing() {
    let sample = |first: u8| {
        let (encoding, mut rng) = (ENCODINGS[usize::from(first % 2)], Rng::with_seed(first.into()));
        let events = ["ADDED", "BOOKMARK"].map(|kind| encode(encoding, kind, "5", &mut rng)).concat();
        [vec![first], encoding.error_frame(&Status::new(StatusCode::GONE, "gone")), events].concat()
    };
    hibernal_hw_tests::fuzz(&[0, 1, 2, 3].map(sample), |input| {
        let Some((&first, stream)) = input.split_first() else { return };
        let encoding = ENCODINGS[usize::from(first % 2)];
        let pieces = cut_up(encoding, stream, &mut Rng::with_seed(first.into()));
        assert!(joined(&pieces) == stream, "the guest must get the server's own bytes");
        assert!(pieces == cut_up(encoding, stream, &mut Rng::with_seed(256)), "the cuts must not matter");
        for Piece::Frame(bytes) | Piece::Opaque(bytes) in pieces {
            Position::Unordered.advance(&encoding.peek(&bytes));
        }
    });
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
fn an_event_that_finds_no_room_is_passed_on_in_parts_and_the_next_is_whole() {
    for encoding in ENCODINGS {
        let large = encoding.error_frame(&Status::new(StatusCode::GONE, "x".repeat(GUEST_BYTES + 100_000)));
        let next = encode(encoding, "ADDED", "5", &mut Rng::with_seed(1));
        let mut pieces = cut_up(encoding, &[&large[..], &next].concat(), &mut Rng::with_seed(1));
        assert_eq!(pieces.pop(), Some(Piece::Frame(next.into())));
        assert!(joined(&pieces) == large);
        assert!(pieces.iter().all(|it| matches!(it, Piece::Opaque(bytes) if bytes.len() <= GUEST_BYTES + 16384)));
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
