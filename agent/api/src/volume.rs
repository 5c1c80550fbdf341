//! `spec.volumes` and `spec.volumeMounts`.

use k8s_openapi::api::core::v1::{
    ConfigMapVolumeSource, DownwardAPIVolumeSource, EmptyDirVolumeSource, ProjectedVolumeSource, SecretVolumeSource,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Files under a name that a mount can refer to. Give one source.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Volume {
    /// The name that `volumeMounts` uses.
    pub name: String,
    /// The ConfigMap whose keys become files.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub config_map: Option<ConfigMapVolumeSource>,
    /// The Secret whose keys become files.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Option<SecretVolumeSource>,
    /// A writable folder in memory. Its `sizeLimit` is added to the quota that it shares with `/tmp`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub empty_dir: Option<EmptyDirVolumeSource>,
    /// The operator's own fields, as files.
    #[serde(default, rename = "downwardAPI", skip_serializing_if = "Option::is_none")]
    pub downward_api: Option<DownwardAPIVolumeSource>,
    /// Files from ConfigMaps, Secrets, the operator's fields and tokens of its ServiceAccount.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub projected: Option<ProjectedVolumeSource>,
    /// `tls.crt`, `tls.key` and `ca.crt` for the operator's Services. The host renews them, and gives the certificate
    /// to the webhook configurations that call those Services.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub serving_certificate: Option<ServingCertificate>,
}

/// A certificate that the host makes. It has no settings.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ServingCertificate {}

/// The place of a volume in the operator's file system.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct VolumeMount {
    /// The name of an entry in `volumes`.
    pub name: String,
    /// An absolute path: the volume's folder or, with `subPath`, that one file.
    pub mount_path: String,
    /// Mounts only this path of the volume.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sub_path: Option<String>,
    /// Keeps an `emptyDir` from being written. All other mounts are read-only anyway.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub read_only: Option<bool>,
}
