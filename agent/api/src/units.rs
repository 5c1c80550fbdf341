//! Quantities and durations, as Kubernetes users write them.
//!
//! Both keep their text and are parsed on use, so one operator's bad value cannot stop a list from decoding.

use std::borrow::Cow;
use std::time::Duration;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// The longest duration that a resource may state: ten years.
const MAX_SPAN: Duration = Duration::from_secs(10 * 365 * 86_400);

/// The longest text of a quantity.
pub(crate) const MAX_AMOUNT_CHARS: usize = 64;

/// A value that could not be read.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum UnitError {
    /// Not a quantity, or not above zero.
    #[error("{0:?} is not a positive quantity; write one like 64Mi or 500m")]
    Amount(String),
    /// Not a duration, or too long.
    #[error("{0:?} is not a duration of at most ten years; write one like 500ms, 30s or 1h30m")]
    Span(String),
}

/// A Kubernetes quantity: a number, or text such as `64Mi` or `500m`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Amount(pub serde_json::Value);

impl Amount {
    /// The value in bytes or cores, which is above zero.
    pub fn value(&self) -> Result<f64, UnitError> {
        self.value_or_zero().ok().filter(|value| *value > 0.0).ok_or_else(|| UnitError::Amount(self.text()))
    }

    fn text(&self) -> String {
        self.0.as_str().map_or_else(|| self.0.to_string(), str::to_owned)
    }

    /// The value in bytes or cores, which may be zero.
    pub fn value_or_zero(&self) -> Result<f64, UnitError> {
        const SUFFIXES: [(&str, f64); 15] = [
            ("Ki", (1u64 << 10) as f64),
            ("Mi", (1u64 << 20) as f64),
            ("Gi", (1u64 << 30) as f64),
            ("Ti", (1u64 << 40) as f64),
            ("Pi", (1u64 << 50) as f64),
            ("Ei", (1u64 << 60) as f64),
            ("n", 1e-9),
            ("u", 1e-6),
            ("m", 1e-3),
            ("k", 1e3),
            ("M", 1e6),
            ("G", 1e9),
            ("T", 1e12),
            ("P", 1e15),
            ("E", 1e18),
        ];
        let text = self.text();
        let (number, scale) = SUFFIXES
            .iter()
            .find_map(|(suffix, scale)| Some((text.strip_suffix(suffix)?, *scale)))
            .unwrap_or((&text, 1.0));
        match number.parse::<f64>().map(|number| number * scale) {
            Ok(value) if value.is_finite() && value >= 0.0 && text.len() <= MAX_AMOUNT_CHARS => Ok(value),
            _ => Err(UnitError::Amount(text)),
        }
    }
}

impl From<&str> for Amount {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl JsonSchema for Amount {
    fn schema_name() -> Cow<'static, str> {
        "Amount".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        // Not int-or-string, which would refuse `cpu: 0.5` although a Pod accepts it.
        json_schema!({ "x-kubernetes-preserve-unknown-fields": true })
    }
}

/// A duration such as `500ms`, `30s` or `1h30m`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Span(
    #[schemars(length(max = 64), regex(pattern = r"^(0|([0-9]+(\.[0-9]+)?(ns|us|µs|ms|s|m|h))+)$"))] pub String,
);

impl Span {
    /// The duration.
    pub fn value(&self) -> Result<Duration, UnitError> {
        // Term by term, because humantime can panic when a sum overflows.
        let mut terms = self.0.as_bytes().chunk_by(|one, next| !(one.is_ascii_alphabetic() && next.is_ascii_digit()));
        let add = |sum: Duration, term| sum.checked_add(humantime::parse_duration(str::from_utf8(term).ok()?).ok()?);
        let parsed = terms.try_fold(Duration::ZERO, add).filter(|_| !self.0.is_empty());
        parsed.filter(|span| *span <= MAX_SPAN).ok_or_else(|| UnitError::Span(self.0.clone()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_read_as_in_a_pod() {
        for (text, value) in [
            ("256Mi", 268_435_456.0),
            ("1.5Gi", 1_610_612_736.0),
            ("500m", 0.5),
            ("2", 2.0),
            ("129e6", 129e6),
            ("1k", 1e3),
        ] {
            assert_eq!(Amount::from(text).value(), Ok(value), "{text}");
        }
        assert_eq!(serde_json::from_str::<Amount>("0.25").unwrap().value(), Ok(0.25));
    }

    #[test]
    fn bad_quantities_are_named() {
        for text in ["", "Mi", "64MB", "64 Mi", "-1", "0", "inf", "NaN", "1e999", &"1".repeat(MAX_AMOUNT_CHARS + 1)] {
            assert_eq!(Amount::from(text).value(), Err(UnitError::Amount(text.into())));
        }
    }

    #[test]
    fn values_of_any_shape_decode_and_fail_on_use() {
        for json in ["true", "[1]", r#"{"a":1}"#] {
            assert_eq!(serde_json::from_str::<Amount>(json).unwrap().value(), Err(UnitError::Amount(json.into())));
        }
    }

    #[test]
    fn durations_read_as_in_go() {
        for (text, millis) in [("0", 0), ("0s", 0), ("500ms", 500), ("1.5s", 1500), ("1h30m", 5_400_000)] {
            assert_eq!(Span(text.into()).value(), Ok(Duration::from_millis(millis)), "{text}");
        }
        for text in ["", "30", "-1s", "99999999h", "18446744073709551615s1000000000ns"] {
            assert_eq!(Span(text.into()).value(), Err(UnitError::Span(text.into())));
        }
    }
}
