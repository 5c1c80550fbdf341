//! What each kind of volume holds.

use hibernal_api::{Failure, Volume};
use k8s_openapi::api::core::v1::{DownwardAPIVolumeFile, KeyToPath, ServiceAccountTokenProjection, VolumeProjection};

use super::objects::{Kind, Reference};

/// Where some of a volume's files come from.
pub enum Source<'a> {
    /// An object, and the keys that were picked from it.
    Object(Reference<'a>, &'a [KeyToPath]),
    Fields(&'a [DownwardAPIVolumeFile]),
    Token(&'a ServiceAccountTokenProjection),
    Certificate,
}

fn object<'a>(kind: Kind, name: &'a str, optional: Option<bool>, items: &'a Option<Vec<KeyToPath>>) -> Source<'a> {
    Source::Object(Reference { kind, name, optional }, items.as_deref().unwrap_or_default())
}

/// An `emptyDir` has none.
pub fn sources(volume: &Volume) -> Result<Vec<Source<'_>>, Failure> {
    let Volume { name, config_map, secret, empty_dir, downward_api, projected, serving_certificate } = volume;
    let invalid = |kinds: &str| Failure::invalid_spec(format!("the volume {name:?} needs one of {kinds}"));
    let given = [
        config_map.as_ref().map(|from| Ok(vec![object(Kind::ConfigMap, &from.name, from.optional, &from.items)])),
        secret.as_ref().map(|from| {
            Ok(vec![object(Kind::Secret, from.secret_name.as_deref().unwrap_or_default(), from.optional, &from.items)])
        }),
        empty_dir.as_ref().map(|_| Ok(Vec::new())),
        downward_api.as_ref().map(|from| Ok(vec![Source::Fields(from.items.as_deref().unwrap_or_default())])),
        serving_certificate.as_ref().map(|_| Ok(vec![Source::Certificate])),
        projected.as_ref().map(|from| {
            let sources = from.sources.iter().flatten().map(projection).collect::<Option<_>>();
            sources.ok_or_else(|| invalid("configMap, secret, downwardAPI and serviceAccountToken in each source"))
        }),
    ];
    only(given).ok_or_else(|| invalid("configMap, secret, emptyDir, downwardAPI, projected and servingCertificate"))?
}

fn projection(from: &VolumeProjection) -> Option<Source<'_>> {
    only([
        from.config_map.as_ref().map(|from| object(Kind::ConfigMap, &from.name, from.optional, &from.items)),
        from.secret.as_ref().map(|from| object(Kind::Secret, &from.name, from.optional, &from.items)),
        from.downward_api.as_ref().map(|from| Source::Fields(from.items.as_deref().unwrap_or_default())),
        from.service_account_token.as_ref().map(Source::Token),
    ])
}

fn only<T, const N: usize>(choices: [Option<T>; N]) -> Option<T> {
    let mut given = choices.into_iter().flatten();
    given.next().filter(|_| given.next().is_none())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_volume_and_each_of_its_projections_need_exactly_one_source() {
        for (mut volume, count) in [
            (json!({"emptyDir": {}}), Some(0)),
            (
                json!({"projected": {"sources": [{"secret": {"name": "a"}}, {"serviceAccountToken": {"path": "t"}}]}}),
                Some(2),
            ),
            (json!({}), None),
            (json!({"emptyDir": {}, "secret": {"secretName": "a"}}), None),
            (json!({"projected": {"sources": [{"clusterTrustBundle": {"path": "a"}}]}}), None),
        ] {
            volume["name"] = "v".into();
            let volume = serde_json::from_value(volume).unwrap();
            assert_eq!(sources(&volume).ok().map(|sources| sources.len()), count, "{volume:?}");
        }
    }
}
