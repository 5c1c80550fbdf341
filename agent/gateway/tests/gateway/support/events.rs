//! Reads a watch as a client does.

use anyhow::{Context, Result, ensure};
use http::{Request, header};
use http_body_util::BodyExt;
use kube::client::Body;
use serde_json::Value;

pub const JSON: &str = "application/json";
pub const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";

pub struct Events {
    pub content_type: String,
    body: Body,
    buffer: Vec<u8>,
}

impl Events {
    pub async fn open(client: &kube::Client, target: &str, accept: &str) -> Result<Self> {
        let response = client.send(Request::get(target).header(header::ACCEPT, accept).body(Body::empty())?).await?;
        ensure!(response.status() == 200, "{target} gave {}", response.status());
        let content_type = response.headers()[header::CONTENT_TYPE].to_str()?.to_owned();
        Ok(Self { content_type, body: response.into_body(), buffer: Vec::new() })
    }

    /// The next event's bytes, or `None` at a clean end. A cut connection or a partial event is an error.
    pub async fn frame(&mut self) -> Result<Option<Vec<u8>>> {
        loop {
            let size = if self.content_type.starts_with(PROTOBUF) {
                self.buffer.first_chunk().map(|prefix| u32::from_be_bytes(*prefix) as usize + 4)
            } else {
                self.buffer.iter().position(|byte| *byte == b'\n').map(|newline| newline + 1)
            };
            if let Some(size) = size.filter(|size| *size <= self.buffer.len()) {
                return Ok(Some(self.buffer.drain(..size).collect()));
            }
            let Some(frame) = self.body.frame().await else {
                ensure!(self.buffer.is_empty(), "the watch ended inside an event");
                return Ok(None);
            };
            self.buffer.extend(frame?.into_data().unwrap_or_default());
        }
    }

    pub async fn next(&mut self) -> Result<Option<Value>> {
        Ok(self.frame().await?.map(|frame| serde_json::from_slice(&frame)).transpose()?)
    }

    pub async fn event(&mut self) -> Result<Value> {
        self.next().await?.context("the watch ended")
    }

    /// The [`summary`] of the next event that is not a bookmark.
    pub async fn change(&mut self) -> Result<String> {
        loop {
            let event = self.event().await?;
            if event["type"] != "BOOKMARK" {
                return Ok(summary(&event));
            }
        }
    }

    /// Reads on to a bookmark at `least` or later, and returns its version. Any other event is an error.
    pub async fn bookmark_from(&mut self, least: u64) -> Result<u64> {
        loop {
            let event = self.event().await?;
            ensure!(event["type"] == "BOOKMARK", "expected a bookmark, not {event}");
            if version(&event["object"]) >= least {
                return Ok(version(&event["object"]));
            }
        }
    }
}

/// For example `ADDED a`, or `ERROR 410`.
pub fn summary(event: &Value) -> String {
    let object = &event["object"];
    let subject = object["metadata"]["name"].as_str().map_or_else(|| object["code"].to_string(), str::to_owned);
    format!("{} {subject}", event["type"].as_str().unwrap())
}

pub fn version(object: &Value) -> u64 {
    object["metadata"]["resourceVersion"].as_str().unwrap().parse().unwrap()
}

pub fn contains(bytes: &[u8], text: &str) -> bool {
    bytes.windows(text.len()).any(|window| window == text.as_bytes())
}
