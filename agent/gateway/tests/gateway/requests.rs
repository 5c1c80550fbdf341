//! Ordinary requests, and ones that are not what they should be.

use anyhow::Result;
use hibernal_gateway::{Activity, MAX_BODY_BYTES, MAX_HEAD_BYTES, Timing};
use http::Request;
use kube::client::Body;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::{JSON, PROTOBUF, Relay, assert_failure, call, connect, exchange, get, object, run};

#[test]
fn every_verb_works_and_counts_as_work() -> Result<()> {
    run(Timing::default(), async |cluster, scene| {
        let (all, one) = (scene.path("configmaps"), scene.path("configmaps/a"));
        let map = |text| object("configmaps", &scene.namespace, "a", json!({}), text);
        let applied = format!("{one}?fieldManager=test&force=true");
        for (request, content_type, body, expected) in [
            (Request::post(&all), JSON, map("created"), 201),
            (Request::post(&all), JSON, map("again"), 409),
            (Request::put(&one), JSON, map("replaced"), 200),
            (Request::patch(&one), "application/merge-patch+json", map("patched"), 200),
            (Request::patch(&applied), "application/apply-patch+yaml", map("applied"), 200),
        ] {
            let (code, answer) = call(&scene.guest, request.header("content-type", content_type), &body).await?;
            assert_eq!(code, expected, "{answer}");
            assert_eq!(cluster.get(&body).await?["data"] == body["data"], code != 409);
        }
        assert_eq!(get(&scene.guest, &one).await?, get(&cluster.client(), &one).await?);
        assert_eq!(call(&scene.guest, Request::delete(&one), &Value::Null).await?.0, 200);
        assert_failure(&get(&scene.guest, &one).await?.1, 404, "NotFound");

        scene.touch(cluster, "b").await?;
        assert_eq!(call(&scene.guest, Request::delete(&all), &json!({})).await?.0, 200);
        assert_eq!(get(&scene.guest, &all).await?.1["items"], json!([]));
        let activity = scene.take_activity();
        assert!(activity.len() >= 20 && !activity.contains(&Activity::Upkeep), "{activity:?}");
        assert_eq!(scene.relay.accepted(), 1);
        Ok(())
    })
}

#[test]
fn large_bodies_stream_both_ways_in_json_and_protobuf() -> Result<()> {
    run(Timing::default(), async |cluster, scene| {
        let map = object("configmaps", &scene.namespace, "big", json!({}), &"x".repeat(700_000));
        let (code, created) = call(&scene.guest, Request::post(scene.path("configmaps")), &map).await?;
        assert!(code == 201 && created["data"] == map["data"]);

        let path = scene.path("configmaps/big");
        let read = async |client: &kube::Client| -> Result<_> {
            let request = Request::get(&path).header("accept", PROTOBUF).body(Body::empty())?;
            Ok(client.send(request).await?.into_body().collect_bytes().await?)
        };
        let encoded = read(&scene.guest).await?;
        assert!(encoded.starts_with(b"k8s\0") && encoded == read(&cluster.client()).await?);
        let replace = Request::put(&path).header("content-type", PROTOBUF).body(encoded.into())?;
        assert_eq!(scene.guest.send(replace).await?.status(), 200);

        // The server refuses this one without reading it.
        let (_, refusal) = call(&scene.guest, Request::post(scene.path("secrets")), &map).await?;
        assert_failure(&refusal, 403, "Forbidden");
        assert_eq!(get(&scene.guest, &path).await?.0, 200);
        Ok(())
    })
}

#[test]
fn chunked_pipelined_and_head_requests_share_a_connection() -> Result<()> {
    run(Timing::default(), async |_, scene| {
        let (all, body) = (scene.path("configmaps"), r#"{"metadata":{"name":"a"}}"#);
        let (start, end) = body.split_at(10);
        let requests = [
            format!("POST {all} HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\na\r\n{start}\r\nf\r\n{end}\r\n0\r\n\r\n"),
            format!("POST {all} HTTP/1.1\r\ncontent-length: {}\r\n\r\n{body}", body.len()),
            "HEAD /healthz HTTP/1.1\r\n\r\n".to_owned(),
            format!("GET {all}?watch=1&timeoutSeconds=1 HTTP/1.1\r\n\r\n"),
            "GET /healthz HTTP/1.0\r\nconnection: upgrade\r\nupgrade: h2c\r\n\r\n".to_owned(),
        ];
        let answers = exchange(&scene.gateway, requests.concat()).await?;
        let answers: Vec<_> = answers.split("HTTP/1.1 ").skip(1).collect();
        assert_eq!(answers.iter().map(|answer| &answer[..3]).collect::<Vec<_>>(), ["201", "409", "403", "200", "200"]);
        assert!(answers[2].ends_with("\r\n\r\n") && answers[4].ends_with("\r\n\r\nok"), "{answers:?}");
        assert!(answers[3].contains("ADDED") && answers[3].ends_with("\r\n0\r\n\r\n"), "{answers:?}");
        Ok(())
    })
}

#[test]
fn an_answer_that_overlaps_an_unread_body_arrives_whole() -> Result<()> {
    run(Timing::default(), async |_, scene| {
        let head = format!("GET {}?watch=1&timeoutSeconds=1 HTTP/1.1\r\n", scene.path("configmaps"));
        let request = format!("{head}content-length: 500000\r\n\r\n{}", "x".repeat(500_000));
        let answer = exchange(&scene.gateway, request).await?;
        assert!(answer.starts_with("HTTP/1.1 200") && answer.ends_with("close\r\n\r\n0\r\n\r\n"), "{answer}");
        Ok(())
    })
}

#[test]
fn a_client_that_expects_100_continue_gets_it() -> Result<()> {
    run(Timing::default(), async |_, scene| {
        let (path, body) = (scene.path("configmaps"), r#"{"metadata":{"name":"a"}}"#);
        let mut connection = connect(&scene.gateway);
        let head = format!("POST {path} HTTP/1.1\r\nexpect: 100-continue\r\ncontent-length: {}\r\n\r\n", body.len());
        for (sent, expected) in [(head.as_str(), "HTTP/1.1 100 Continue\r\n\r\n"), (body, "HTTP/1.1 201 Created")] {
            connection.write_all(sent.as_bytes()).await?;
            let mut answer = vec![0; expected.len()];
            connection.read_exact(&mut answer).await?;
            assert_eq!(String::from_utf8(answer)?, expected);
        }
        Ok(())
    })
}

#[test]
fn bad_requests_get_a_status_that_names_the_cause() -> Result<()> {
    run(Timing::default(), async |_, scene| {
        let path = scene.path("configmaps");
        let closing = |line: &str, headers: &str| format!("{line} HTTP/1.1\r\nconnection: close\r\n{headers}\r\n");
        let post = |headers: &str| closing(&format!("POST {path}"), headers);
        let long_header = format!("x: {}\r\n", "x".repeat(MAX_HEAD_BYTES));
        for (request, code, reason, cause) in [
            ("\x16\x03\x01 hello\r\n\r\n".to_owned(), 400, "BadRequest", "without TLS"),
            ("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_owned(), 400, "BadRequest", "HTTP/1.1"),
            (closing("GET /api", &long_header), 431, "RequestEntityTooLarge", "65536 bytes"),
            (closing("GET /api", &"x: y\r\n".repeat(100)), 431, "RequestEntityTooLarge", "100 headers"),
            (post(&format!("content-length: {}\r\n", MAX_BODY_BYTES + 1)), 413, "RequestEntityTooLarge", "16777216"),
            (post("transfer-encoding: chunked\r\n") + "zz\r\n", 400, "BadRequest", "body"),
            (closing("GET /api/%2e%2e/healthz", ""), 400, "BadRequest", "path"),
            (closing("OPTIONS *", ""), 400, "BadRequest", "path"),
            (closing(&format!("GET {path}?watch=1&timeoutSeconds=soon"), ""), 400, "BadRequest", "\"soon\""),
            (closing(&format!("GET {path}?watch=1"), "upgrade: websocket\r\n"), 400, "BadRequest", "upgrades"),
            (post("upgrade: SPDY/3.1\r\n"), 400, "BadRequest", "upgrades"),
        ] {
            let status = scene.exchange_json(&request).await?;
            assert_failure(&status, code, reason);
            assert!(status["message"].as_str().unwrap().contains(cause), "{status}");
        }
        assert_eq!(scene.relay.accepted(), 0, "none of them may reach the server");
        Ok(())
    })
}

#[test]
fn no_request_leads_to_another_address() -> Result<()> {
    run(Timing::default(), async |cluster, scene| {
        let elsewhere = Relay::start(cluster).await?;
        let address = elsewhere.config(cluster).cluster_url.authority().unwrap().to_string();
        let ask = async |line: String| {
            scene.exchange_json(format!("{line} HTTP/1.1\r\nhost: {address}\r\nconnection: close\r\n\r\n")).await
        };
        assert_eq!(ask(format!("GET https://{address}/api")).await?["kind"], "APIVersions");
        assert_failure(&ask(format!("GET //{address}/api")).await?, 403, "Forbidden");
        assert_failure(&ask(format!("CONNECT {address}")).await?, 405, "MethodNotAllowed");
        assert_eq!(elsewhere.accepted(), 0);
        Ok(())
    })
}
