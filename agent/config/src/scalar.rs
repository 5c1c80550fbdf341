//! Values that the file holds as text, and serde adapters for one, an optional one and a list of them.

use std::fmt::{self, Display};
use std::marker::PhantomData;
use std::net::IpAddr;

use ipnet::IpNet;
use serde::de::{self, Visitor};
use serde::{Deserialize, Deserializer, Serializer};

/// A value whose parser says what was expected.
pub trait Scalar: Display + Sized {
    fn parse(text: &str) -> Result<Self, String>;
}

impl Scalar for String {
    fn parse(text: &str) -> Result<Self, String> {
        Ok(text.into())
    }
}

impl Scalar for IpAddr {
    fn parse(text: &str) -> Result<Self, String> {
        text.parse().map_err(|_| format!("{text:?} is not an IP address such as 192.168.1.1"))
    }
}

impl Scalar for IpNet {
    fn parse(text: &str) -> Result<Self, String> {
        // `IpNet` alone reads 010 as ten, where other programs read eight.
        let parsed = text
            .split_once('/')
            .and_then(|(address, length)| IpNet::new(address.parse().ok()?, length.parse().ok()?).ok());
        parsed.ok_or_else(|| format!("{text:?} is not an address with a prefix length, such as 192.168.1.10/24"))
    }
}

/// Reads an address with a prefix length, as the file has it.
pub fn parse_address(text: &str) -> Result<IpNet, String> {
    IpNet::parse(text)
}

fn parse<T: Scalar, E: de::Error>(text: &str) -> Result<T, E> {
    T::parse(text.trim()).map_err(E::custom)
}

/// Reads a section whose every line is commented out as the default.
pub fn or_default<'de, T: Deserialize<'de> + Default, D: Deserializer<'de>>(input: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(input)?.unwrap_or_default())
}

pub mod required {
    use super::*;

    pub fn serialize<S: Serializer>(value: &impl Scalar, output: S) -> Result<S::Ok, S::Error> {
        output.collect_str(value)
    }

    pub fn deserialize<'de, T: Scalar, D: Deserializer<'de>>(input: D) -> Result<T, D::Error> {
        parse(&String::deserialize(input)?)
    }
}

/// For `#[serde(with)]`, on an optional address or key.
#[allow(missing_docs, reason = "serde names them")]
pub mod optional {
    use super::*;

    pub fn serialize<S: Serializer>(value: &Option<impl Scalar>, output: S) -> Result<S::Ok, S::Error> {
        serde::Serialize::serialize(&value.as_ref().map(ToString::to_string), output)
    }

    pub fn deserialize<'de, T: Scalar, D: Deserializer<'de>>(input: D) -> Result<Option<T>, D::Error> {
        Option::<String>::deserialize(input)?.as_deref().map(parse).transpose()
    }
}

/// A list may also be one value, or several between commas, as WireGuard's own files have them.
pub mod list {
    use super::*;

    pub fn serialize<S: Serializer>(values: &[impl Scalar], output: S) -> Result<S::Ok, S::Error> {
        output.collect_seq(values.iter().map(ToString::to_string))
    }

    pub fn deserialize<'de, T: Scalar, D: Deserializer<'de>>(input: D) -> Result<Vec<T>, D::Error> {
        input.deserialize_any(Items(PhantomData))
    }

    struct Items<T>(PhantomData<T>);

    impl<'de, T: Scalar> Visitor<'de> for Items<T> {
        type Value = Vec<T>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a list")
        }

        fn visit_unit<E: de::Error>(self) -> Result<Vec<T>, E> {
            Ok(Vec::new())
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
            text.split_terminator(',').map(parse).collect()
        }

        fn visit_seq<A: de::SeqAccess<'de>>(self, mut items: A) -> Result<Vec<T>, A::Error> {
            let mut values = Vec::new();
            while let Some(text) = items.next_element::<String>()? {
                values.push(parse(&text)?);
            }
            Ok(values)
        }
    }
}
