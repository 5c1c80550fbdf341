//! What the CLI and the daemon say to each other through the aggregated management API.
//!
//! | Request under [`BASE_PATH`] | Answer |
//! |---|---|
//! | `GET [namespaces/NS/]instances[/NAME]` | [`InstanceStatus`] |
//! | `GET namespaces/NS/instances/NAME/log` | text; takes `follow`, `tailLines`, `sinceSeconds` and `timestamps` |
//! | `POST namespaces/NS/uploads` with an [`UploadRequest`] | [`UploadStatus`], of a new upload or the one to resume |
//! | `PATCH namespaces/NS/uploads/NAME?offset=N` with bytes | [`UploadStatus`] |
//! | `GET namespaces/NS/uploads/NAME` | [`UploadStatus`] |
//! | `POST namespaces/NS/uploads/NAME/finish` | [`UploadStatus`]; says that the client has applied what it could |
//! | `GET bundles[/NAME]`, `DELETE bundles/NAME`, `POST bundles/NAME/rollback[?version=N]` | the bundle's status |
//! | `POST hosts/NODE/update` with an [`UpdateRequest`], `PATCH` with `?digest=D&offset=N`, `GET` with `?digest=D` | [`UploadStatus`] |
//! | `DELETE hosts/NODE/update`, `POST hosts/NODE/rollback[?restoreDatastore=true]` | [`UploadStatus::Done`] |

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ListMeta, ObjectMeta};
use serde::{Deserialize, Serialize};

/// The API group.
pub const GROUP: &str = "manage.hibernal.dev";
/// The API's one version.
pub const VERSION: &str = "v1alpha1";
/// The `apiVersion` of its objects.
pub const API_VERSION: &str = "manage.hibernal.dev/v1alpha1";
/// The path under which it is served.
pub const BASE_PATH: &str = "/apis/manage.hibernal.dev/v1alpha1";
/// The path of the APIService that registers it.
pub const API_SERVICE_PATH: &str = "/apis/apiregistration.k8s.io/v1/apiservices/v1alpha1.manage.hibernal.dev";

/// A status in the wrapping that Kubernetes clients expect.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Object<T> {
    /// Always [`API_VERSION`].
    pub api_version: String,
    /// `Instance`, `Upload` or `Bundle`.
    pub kind: String,
    /// The name and, but for a bundle, the namespace.
    pub metadata: ObjectMeta,
    /// What the device reports.
    pub status: T,
}

impl<T> Object<T> {
    /// Wraps `status`.
    pub fn new(kind: &str, namespace: Option<&str>, name: &str, status: T) -> Self {
        let metadata =
            ObjectMeta { name: Some(name.into()), namespace: namespace.map(Into::into), ..Default::default() };
        Self { api_version: API_VERSION.into(), kind: kind.into(), metadata, status }
    }
}

/// Several [`Object`]s of one kind.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct List<T> {
    /// Always [`API_VERSION`].
    pub api_version: String,
    /// The items' kind, and `List`.
    pub kind: String,
    /// Empty: lists are neither paged nor watched.
    pub metadata: ListMeta,
    /// The objects.
    pub items: Vec<Object<T>>,
    /// Why some nodes' objects are missing.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

impl<T> List<T> {
    /// Wraps `items`, whose kind is `kind`.
    pub fn new(kind: &str, items: Vec<Object<T>>) -> Self {
        let (api_version, kind) = (API_VERSION.into(), format!("{kind}List"));
        Self { api_version, kind, metadata: ListMeta::default(), items, warnings: Vec::new() }
    }
}

/// An operator as the daemon sees it at this moment. None of this is in the datastore.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct InstanceStatus {
    /// The node that runs it.
    pub node: String,
    /// One word, such as `Running` or `Swapped`.
    pub phase: String,
    /// Why it is awake or asleep.
    pub reason: String,
    /// The time until the next known or predicted wake. Relative, because a device's clock may be wrong.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_wake_millis: Option<u64>,
    /// The timer that it will next run for, with the function that set it if that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_timer: Option<String>,
    /// Its latest request, event or connection that was not housekeeping.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_traffic: Option<String>,
    /// Guest memory in RAM.
    pub resident_bytes: u64,
    /// Guest memory on disk.
    pub swapped_bytes: u64,
    /// CPU time so far.
    pub cpu_micros: u64,
    /// How often it has been restored.
    pub swap_ins: u64,
    /// How often it has been swapped out.
    pub swap_outs: u64,
    /// How often it has ended by itself and been started again.
    pub restarts: u32,
}

/// Starts an upload, or finds the caller's unfinished upload of the same file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UploadRequest {
    /// What the file is.
    pub content: Content,
    /// `sha256:` and the file's hash. The hash is the upload's name.
    pub digest: String,
    /// The file's length in bytes.
    pub size: u64,
}

/// Starts sending an OS update to one node, or finds the same one that is being sent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UpdateRequest {
    /// `sha256:` and the file's hash.
    pub digest: String,
    /// The file's length in bytes.
    pub size: u64,
    /// Whether the node is to ignore its maintenance window.
    #[serde(default)]
    pub urgent: bool,
}

/// What can be uploaded. Native code travels only inside a signed bundle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Content {
    /// WebAssembly, for the module store.
    Module,
    /// A signed bundle, to install.
    Bundle,
}

/// How far an upload has come.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "phase")]
pub enum UploadStatus {
    /// The device waits for more bytes.
    Receiving {
        /// Where the next chunk must start.
        offset: u64,
    },
    /// The device checks and stores the file.
    Verifying,
    /// The bundle's modules are stored. The client now applies its manifests, with its own credentials.
    #[serde(rename_all = "camelCase")]
    AwaitingManifests {
        /// The client must write nothing later than this: the device may then be putting the old version back.
        seconds_left: u64,
    },
    /// The device waits for the bundle's operators to be Ready, or puts the previous version back.
    Installing,
    /// The module is stored, or the bundle installed.
    Done {
        /// False if the device had it already.
        changed: bool,
    },
    /// The upload was refused, or the install undone.
    Failed {
        /// The cause.
        message: String,
    },
}

/// One bundle on a device, as its administrator sees it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BundleStatus {
    /// The bundle's name.
    pub name: String,
    /// The installed version, unless it was removed or never installed successfully.
    pub version: Option<u64>,
    /// The versions that it can be rolled back to, newest first.
    pub earlier: Vec<u64>,
    /// Whether a change is under way.
    pub busy: bool,
    /// How the last change that began has ended.
    pub last: Option<Outcome>,
}

/// The longest reason, in bytes. An Event holds no more.
const REASON_LIMIT: usize = 900;

/// How an install ended. This is also the content of a `.result` file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    /// Whether the device now is as was asked.
    pub ok: bool,
    /// What happened, or why not, in one line.
    pub reason: String,
    /// The bundle's name, if its signature was good.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The bundle's version, if its signature was good.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version: Option<u64>,
}

impl Outcome {
    /// Reasons quote guests and servers, so they are cut short and lose their control characters.
    pub fn new(ok: bool, reason: impl ToString, bundle: Option<(&str, u64)>) -> Self {
        let mut reason = reason.to_string().replace(char::is_control, " ");
        reason.truncate(reason.floor_char_boundary(REASON_LIMIT));
        Self { ok, reason, name: bundle.map(|(name, _)| name.to_owned()), version: bundle.map(|(_, version)| version) }
    }
}
