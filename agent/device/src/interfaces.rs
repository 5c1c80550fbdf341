//! The device's network interfaces, as they are now.

use std::ffi::CStr;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// The dummy interface and its address, as `10-hibernal0.network` has them.
pub(crate) const STEADY_INTERFACE: &str = "hibernal0";
pub(crate) const STEADY_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(203, 0, 113, 254));
/// The starts of the names of interfaces by which nobody reaches the device.
const INNER: [&str; 5] = ["lo", STEADY_INTERFACE, "cni", "flannel", "veth"];

/// One address of an interface.
struct Entry {
    interface: String,
    address: IpAddr,
    has_carrier: bool,
}

/// The addresses at which the device can be reached.
pub(crate) fn addresses() -> Vec<IpAddr> {
    let mut found: Vec<_> = entries().into_iter().map(|entry| entry.address).collect();
    found.sort();
    found.dedup();
    found
}

/// The interface that has `address`. Every wired port has a fixed address, so one with a cable comes first.
pub(crate) fn holding(address: IpAddr) -> Option<String> {
    let holders = entries().into_iter().filter(|entry| entry.address == address);
    holders.min_by_key(|entry| !entry.has_carrier).map(|entry| entry.interface)
}

fn entries() -> Vec<Entry> {
    let (mut list, mut found) = (std::ptr::null_mut(), Vec::new());
    // SAFETY: getifaddrs gives a list whose entries, names and addresses are valid until freeifaddrs, and nothing
    // borrowed from it is kept. An address is null, or has the type that its family says.
    unsafe {
        if libc::getifaddrs(&mut list) != 0 {
            return found;
        }
        for entry in std::iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref()) {
            let (name, address) = (CStr::from_ptr(entry.ifa_name).to_string_lossy(), entry.ifa_addr);
            if address.is_null() || INNER.iter().any(|inner| name.starts_with(inner)) {
                continue;
            }
            let address = match i32::from((*address).sa_family) {
                libc::AF_INET => (*address.cast::<libc::sockaddr_in>()).sin_addr.s_addr.to_ne_bytes().into(),
                libc::AF_INET6 => match Ipv6Addr::from((*address.cast::<libc::sockaddr_in6>()).sin6_addr.s6_addr) {
                    address if address.is_unicast_link_local() => continue,
                    address => address.into(),
                },
                _ => continue,
            };
            let has_carrier = entry.ifa_flags & libc::IFF_RUNNING as u32 != 0;
            found.push(Entry { interface: name.into(), address, has_carrier });
        }
        libc::freeifaddrs(list);
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_overlay_makes_the_dummy_interface_and_answers_pods_there() {
        let network = include_str!("../../../rootfs-overlay/usr/lib/systemd/network/10-hibernal0.network");
        assert!(network.contains(&format!("Name={STEADY_INTERFACE}\n")));
        assert!(network.contains(&format!("Address={STEADY_ADDRESS}/")));
        let resolver = include_str!("../../../rootfs-overlay/usr/lib/systemd/resolved.conf.d/hibernal.conf");
        assert!(resolver.contains(&format!("DNSStubListenerExtra={STEADY_ADDRESS}\n")));
        let for_pods = include_str!("../../../rootfs-overlay/etc/rancher/k3s/resolv.conf");
        assert!(for_pods.contains(&format!("nameserver {STEADY_ADDRESS}\n")));
    }
}
