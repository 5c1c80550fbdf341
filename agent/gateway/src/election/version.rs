//! A Lease's resource version. The gateway's renewals move it on behind the guest's back.

use serde_json::Value;

use crate::watch::protobuf;

pub(super) fn of(lease: &Value) -> String {
    lease["metadata"]["resourceVersion"].as_str().unwrap_or_default().into()
}

/// An object in JSON or protobuf with the version `new`, if it has the version `old`.
pub(super) fn replace(object: &[u8], old: &str, new: &str) -> Option<Vec<u8>> {
    let Ok(mut object) = serde_json::from_slice::<Value>(object) else {
        return protobuf::replace_version(object, old, new);
    };
    *object.pointer_mut("/metadata/resourceVersion").filter(|version| **version == old)? = new.into();
    serde_json::to_vec(&object).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_version_that_the_guest_was_shown_is_replaced() {
        let json = br#"{"metadata":{"resourceVersion":"7"}}"#;
        assert_eq!(replace(json, "7", "9").unwrap(), br#"{"metadata":{"resourceVersion":"9"}}"#);
        let binary = b"k8s\0\x0a\x00\x12\x05\x0a\x03\x32\x017";
        assert_eq!(replace(binary, "7", "9").unwrap(), b"k8s\0\x0a\x00\x12\x0a\x0a\x03\x32\x017\x0a\x03\x32\x019");
        for object in [&json[..], binary, b"", b"[]", b"k8s\0\x12\xff"] {
            assert_eq!(replace(object, "6", "9"), None);
        }
    }
}
