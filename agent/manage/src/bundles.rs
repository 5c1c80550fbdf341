//! The installed bundles. Changes to them are made with the caller's own rights.

use std::sync::Arc;

use hibernal_api::manage::{BundleStatus, List, Object};
use hibernal_installer::{Caller, Error, Installer};

use crate::reply::{self, Failure, Response};

const KIND: &str = "Bundle";

fn wrap(bundle: BundleStatus) -> Object<BundleStatus> {
    Object::new(KIND, None, &bundle.name.clone(), bundle)
}

pub(crate) fn list(installer: &Installer) -> Result<Response, Failure> {
    Ok(reply::json(&List::new(KIND, installer.bundles()?.into_iter().map(wrap).collect())))
}

pub(crate) fn get(installer: &Installer, name: &str) -> Result<Response, Failure> {
    match installer.bundle(name)? {
        BundleStatus { version: None, busy: false, last: None, .. } => Err(Error::NotInstalled(name.to_owned()).into()),
        bundle => Ok(reply::json(&wrap(bundle))),
    }
}

/// Answers once the rollback has begun.
pub(crate) async fn rollback(
    installer: &Arc<Installer>,
    name: &str,
    to: Option<u64>,
    caller: Caller,
) -> Result<Response, Failure> {
    installer.rollback(name, to, caller).await?;
    get(installer, name)
}

/// Answers once the bundle's objects are deleted.
pub(crate) async fn remove(installer: &Arc<Installer>, name: &str, caller: Caller) -> Result<Response, Failure> {
    installer.remove(name, caller).await?;
    get(installer, name)
}
