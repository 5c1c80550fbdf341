//! Which addresses a download or an operator may connect to.
//!
//! Whoever can write a WasmOperator chooses its URL and its egress rules. Without this rule they could make the
//! daemon call services that trust their callers for being on the same machine or link, such as a cloud's metadata
//! service.

use std::io;
use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;

/// What kind of address this is, if it is refused. `own` are the node's addresses.
pub fn refusal(address: IpAddr, own: &[IpAddr], allowed: &[IpNet]) -> Option<&'static str> {
    let address = unwrapped(address);
    if allowed.iter().any(|network| network.contains(&address)) {
        return None;
    }
    match address {
        _ if address.is_loopback() => Some("a loopback address"),
        // Linux takes a connection to the unspecified address to mean this machine.
        IpAddr::V4(v4) if v4.octets()[0] == 0 => Some("a name for this machine"),
        _ if address.is_unspecified() => Some("a name for this machine"),
        IpAddr::V4(v4) if v4.is_link_local() => Some("a link-local address"),
        IpAddr::V6(v6) if v6.is_unicast_link_local() => Some("a link-local address"),
        _ if address.is_multicast() || address == Ipv4Addr::BROADCAST => Some("not one machine's address"),
        _ if own.contains(&address) => Some("one of this node's own addresses"),
        _ => None,
    }
}

/// The IPv4 address that an IPv4-mapped or a NAT64 address leads to.
pub(crate) fn unwrapped(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V6(v6) if v6.segments()[..6] == [0x64, 0xff9b, 0, 0, 0, 0] => {
            Ipv4Addr::from(v6.to_bits() as u32).into()
        }
        _ => address.to_canonical(),
    }
}

/// The addresses of this machine's interfaces now. DHCP changes them.
#[cfg(unix)]
pub fn own_addresses() -> io::Result<Vec<IpAddr>> {
    let mut list = std::ptr::null_mut();
    // SAFETY: `list` is a valid place for getifaddrs to store a pointer.
    if unsafe { libc::getifaddrs(&mut list) } != 0 {
        return Err(io::Error::last_os_error());
    }
    let (mut next, mut addresses) = (list, Vec::new());
    // SAFETY: the list and all that it points to stay valid until freeifaddrs, after which nothing uses them. Each
    // address is null, or is the structure that its family names.
    unsafe {
        while let Some(interface) = next.as_ref() {
            let address = interface.ifa_addr;
            match address.as_ref().map(|address| i32::from(address.sa_family)) {
                Some(libc::AF_INET) => {
                    let v4 = address.cast::<libc::sockaddr_in>().read_unaligned();
                    addresses.push(IpAddr::from(v4.sin_addr.s_addr.to_ne_bytes()));
                }
                Some(libc::AF_INET6) => {
                    addresses
                        .push(IpAddr::from(address.cast::<libc::sockaddr_in6>().read_unaligned().sin6_addr.s6_addr));
                }
                _ => {}
            }
            next = interface.ifa_next;
        }
        libc::freeifaddrs(list);
    }
    Ok(addresses)
}

/// Only devices ask, and they run Linux.
#[cfg(not(unix))]
pub fn own_addresses() -> io::Result<Vec<IpAddr>> {
    Err(io::ErrorKind::Unsupported.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_refused(address: &str, allowed: &[&str]) -> bool {
        let own = ["192.168.1.20", "2001:db8::20"].map(|own| own.parse().unwrap());
        let allowed: Vec<_> = allowed.iter().map(|network| network.parse().unwrap()).collect();
        refusal(address.parse().unwrap(), &own, &allowed).is_some()
    }

    #[test]
    fn this_machine_and_its_link_are_refused_in_every_spelling() {
        let loopback = ["127.0.0.1", "127.255.0.9", "::1", "::ffff:127.0.0.1", "64:ff9b::7f00:1"];
        let unspecified = ["0.0.0.0", "0.1.2.3", "::", "::ffff:0.0.0.0"];
        let link = ["169.254.169.254", "::ffff:169.254.0.1", "64:ff9b::a9fe:a9fe", "fe80::1", "febf::1"];
        let own = ["192.168.1.20", "::ffff:192.168.1.20", "2001:db8::20"];
        for address in [&loopback[..], &unspecified, &link, &own, &["224.0.0.1", "ff02::1", "255.255.255.255"]].concat()
        {
            assert!(is_refused(address, &[]), "{address}");
        }
    }

    #[test]
    fn the_sites_network_and_the_internet_are_allowed() {
        for address in ["192.168.1.21", "10.0.0.1", "203.0.113.7", "2001:db8::21", "fd00::1", "64:ff9b::cb00:7107"] {
            assert!(!is_refused(address, &[]), "{address}");
        }
    }

    #[test]
    fn an_exception_covers_only_what_it_lists() {
        let allowed = ["127.0.0.1/32", "192.168.1.0/24"];
        for address in ["127.0.0.1", "::ffff:127.0.0.1", "192.168.1.20"] {
            assert!(!is_refused(address, &allowed), "{address}");
        }
        for address in ["127.0.0.2", "::1", "169.254.169.254", "2001:db8::20"] {
            assert!(is_refused(address, &allowed), "{address}");
        }
    }

    #[cfg(unix)]
    #[test]
    fn the_interfaces_include_loopback() {
        assert!(own_addresses().unwrap().contains(&Ipv4Addr::LOCALHOST.into()));
    }
}
