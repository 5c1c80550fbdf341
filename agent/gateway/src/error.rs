use crate::Identity;

/// Why the gateway cannot act for an operator.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The host's kubeconfig describes a server that the gateway cannot use.
    #[error("cannot use the kubeconfig's server {server}: {cause}")]
    Config {
        /// The server's URL.
        server: String,
        /// What is wrong with it.
        cause: String,
    },
    /// The ServiceAccount, or its namespace, does not exist.
    #[error("ServiceAccount {0} does not exist; create it, or name another in spec.serviceAccountName")]
    MissingServiceAccount(Identity),
    /// The API server answered, but gave no token.
    #[error("the API server gave no token for ServiceAccount {identity}: {cause}")]
    TokenRefused {
        /// Whom the token was for.
        identity: Identity,
        /// The server's answer.
        cause: String,
    },
    /// The operator no longer holds a Lease by which it leads.
    #[error("it lost its leader election's Lease {lease}: {cause}")]
    LeaseLost {
        /// The Lease's name.
        lease: String,
        /// What became of it.
        cause: String,
    },
    /// The API server is down, overloaded or out of reach. Trying again may help.
    #[error("cannot reach the API server at {server}: {cause}")]
    Unreachable {
        /// The server's host and port.
        server: String,
        /// What failed.
        cause: String,
    },
}
