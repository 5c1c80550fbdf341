//! The open ports of all of a node's operators.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use hibernal_api::Failure;
use parking_lot::Mutex;
use tokio::runtime::Handle;

use crate::{Exposure, Owner, Ports, Settings, service};

/// Opens operators' ports.
pub struct Ingress {
    settings: Settings,
    runtime: Handle,
    /// By `namespace/name`.
    open: Mutex<HashMap<String, Arc<Ports>>>,
}

impl Ingress {
    /// The ports will be served on the current runtime.
    pub fn new(settings: Settings) -> Arc<Self> {
        Arc::new(Self { settings, runtime: Handle::current(), open: Mutex::default() })
    }

    /// The address at which ports are opened.
    pub async fn address(&self) -> Result<IpAddr, Failure> {
        service::address(&self.settings).await
    }

    /// The operator's ports, once a Service leads to them.
    pub async fn open(self: &Arc<Self>, owner: Arc<dyn Owner>, exposure: Exposure) -> Result<Arc<Ports>, Failure> {
        let ports = {
            let (mut open, key) = (self.open.lock(), owner.id().to_string());
            match open.get(&key).cloned() {
                Some(ports) if ports.serves(&owner, &exposure) => ports,
                previous => {
                    let (this, ports) = (self.clone(), Arc::new(Ports::new(owner, exposure)));
                    open.insert(key, ports.clone());
                    let served = ports.clone();
                    self.runtime.spawn(async move {
                        hibernal_base::essential("an operator's Services", served.run(&this.settings, previous)).await;
                        this.open.lock().retain(|_, other| !Arc::ptr_eq(other, &served));
                    });
                    ports
                }
            }
        };
        ports.published().await.map(|()| ports)
    }
}
