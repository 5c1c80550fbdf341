//! The installed bundles. Changes to them are made with the caller's own rights.

use std::sync::Arc;

use hibernal_api::manage::{List, Object};
use hibernal_delivery::{BundleStatus, Caller, Delivery, Error};

use crate::reply::{self, Failure, Response};

const KIND: &str = "Bundle";

fn wrap(bundle: BundleStatus) -> Object<BundleStatus> {
    Object::new(KIND, None, &bundle.name.clone(), bundle)
}

pub(crate) fn list(delivery: &Delivery) -> Result<Response, Failure> {
    Ok(reply::json(&List::new(KIND, delivery.bundles()?.into_iter().map(wrap).collect())))
}

pub(crate) fn get(delivery: &Delivery, name: &str) -> Result<Response, Failure> {
    match delivery.bundle(name)? {
        BundleStatus { version: None, busy: false, last: None, .. } => Err(Error::NotInstalled(name.to_owned()).into()),
        bundle => Ok(reply::json(&wrap(bundle))),
    }
}

/// Answers once the rollback has begun.
pub(crate) async fn rollback(
    delivery: &Arc<Delivery>,
    name: &str,
    to: Option<u64>,
    caller: Caller,
) -> Result<Response, Failure> {
    delivery.rollback(name, to, caller).await?;
    get(delivery, name)
}

/// Answers once the bundle's objects are deleted.
pub(crate) async fn remove(delivery: &Arc<Delivery>, name: &str, caller: Caller) -> Result<Response, Failure> {
    delivery.remove(name, caller).await?;
    get(delivery, name)
}
