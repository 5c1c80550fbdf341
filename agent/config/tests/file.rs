//! The configuration file, as people and the CLI write it.

use std::fs;
use std::time::SystemTime;

use hibernal_config::{Config, DiskClass, Key, Role, Seed, find};

const KEY: &str = "5Wn0Yz7kC0m3pUq1oYl9mJ2cVx8bR4tE6aS1dF3gH2o=";
const SIGNER: &str = "MCowBQYDK2VwAyEAGb9ECWmEzf6FQbrBZ9w7lshQhqowtrbLDFw4rXAxZuE=";
const FULL: &str = include_str!("full.yaml");

fn read(bytes: impl AsRef<[u8]>) -> Result<Config, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    Config::read(file.path()).map_err(|error| error.to_string())
}

fn seeded() -> Config {
    Config { seed: Some(Seed::generate("shed", SystemTime::now()).unwrap()), ..read(FULL).unwrap() }
}

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(bytes).collect()
}

#[test]
fn every_field_is_read() {
    let config = read(FULL).unwrap();
    assert_eq!(config.server_names(), ["shed", "shed.local", "192.168.1.20", "10.99.0.2", "shed.example.com"]);
    assert_eq!((config.role, config.disk_class), (Role::Server, DiskClass::Hdd));
    assert_eq!(format!("{} {}", config.role, config.disk_class), "server hdd");
    assert_eq!(
        format!("{:?} {:?}", config.network.gateway, config.network.dns),
        "Some(192.168.1.1) [192.168.1.1, ::2]"
    );
    assert_eq!(config.trust_pem(), format!("-----BEGIN PUBLIC KEY-----\n{SIGNER}\n-----END PUBLIC KEY-----\n"));
    let wifi = config.wifi.unwrap();
    assert_eq!([wifi.ssid, wifi.password.unwrap(), wifi.country], ["Garden Shed", "0123456789", "NO"]);
    assert_eq!(config.proxy.unwrap().except, ["example.com", "172.16.0.0/12"]);
    assert_eq!(config.registry_mirrors["docker.io"].0[1], "http://192.168.1.2:5000/v2/hub");
    let peer = config.wireguard.unwrap().peer;
    assert_eq!(
        format!("{} {:?} {}", peer.public_key, peer.allowed_ips, peer.keepalive),
        format!("{KEY} [10.99.0.0/24] 25")
    );
}

#[test]
fn a_channel_is_a_url_that_stays_one_word_in_a_unit() {
    let with = |url: &str| read(format!("name: shed\nchannel: {url:?}\n"));
    for url in ["https://a.test", "http://user:p%20w@192.0.2.1:8080/stable/", "https://[::2]/a?b=c"] {
        assert_eq!(with(url).unwrap().channel.as_deref(), Some(url));
    }
    for url in ["a.test", "ftp://a.test", "https://", "https://a.test:port/", "https://u:secret@a.test/a --trust=b"] {
        let error = with(url).unwrap_err();
        assert!(error.contains("channel: write a URL") && !error.contains("secret"), "{error}");
    }
}

#[test]
fn a_file_saved_on_windows_reads_the_same() {
    let config = seeded();
    let text = config.to_yaml().replace('\n', "\r\n");
    let marked = format!("\u{feff}{text}").into_bytes();
    for saved in [utf16(&text, u16::to_le_bytes), utf16(&text, u16::to_be_bytes), marked, text.trim().into()] {
        assert_eq!(read(saved).unwrap(), config);
    }
}

#[test]
fn loose_spellings_mean_the_same() {
    let pem = format!("|\n    -----BEGIN PUBLIC KEY-----\n    {SIGNER}\n    -----END PUBLIC KEY-----");
    for (usual, loose) in [("[192.168.1.1, \"::2\"]", "192.168.1.1, ::2"), (SIGNER, &pem), ("format: 1\n", "---\n")] {
        assert!(FULL.contains(usual));
        assert_eq!(read(FULL.replace(usual, loose)), read(FULL), "{loose}");
    }
    assert_eq!(read("name: shed\nnetwork:\n#  address: x\ntlsNames:\nwireguard:\n").unwrap(), Config::named("shed"));
}

#[test]
fn names_that_yaml_could_take_for_something_else_survive() {
    for name in ["no", "null", "1e3", "0x10", "2024-01-01", "true"] {
        let config = Config { tls_names: vec![name.into()], ..Config::named(name) };
        assert_eq!(read(config.to_yaml()).unwrap(), config);
    }
}

#[test]
fn any_name_and_password_of_a_wireless_network_survive() {
    for text in ["00012345", "1.5e+300", " \"a\" #b: 'c' ", "null\n\tfalse", "café ☕ 123"] {
        let mut config = read(FULL).unwrap();
        config.wifi.iter_mut().for_each(|wifi| (wifi.ssid, wifi.password) = (text.into(), Some(text.into())));
        assert_eq!(read(config.to_yaml()).unwrap(), config);
    }
}

#[test]
fn a_wrong_setting_is_explained() {
    for (right, wrong, explanation) in [
        ("format: 1", "format: 2\nfuture: 1", "reads format 1, not 2"),
        ("name: shed", "name: My Shed", "name: \"My Shed\" cannot be a host name"),
        ("name: shed", "nmae: shed", "nmae"),
        ("name: shed", "name: shed\nname: barn", "line 4"),
        ("role: server", "role: master", "single"),
        ("role: server", "role: agent", "an agent needs its server's URL"),
        ("role: server", "role: agent\njoin: 10.0.0.1", "is not a server's URL"),
        ("role: server", "role: agent\njoin: https://10.0.0.1:6443", "needs its cluster's token"),
        ("role: server", "join: https://10.0.0.1:6443", "a single server joins nothing"),
        ("  address: 192.168.1.20/24\n", "", "etcd needs a fixed address"),
        ("role: server", "role: server\nprofile: operators-only", "is for a device that is alone"),
        ("Garden Shed", "The Garden Shed at the End of the Lane", "1 to 32 bytes, not 38"),
        ("country: NO", "country: Norway", "is not a country's two letters"),
        ("  country: NO\n", "", "country"),
        ("  password: 0123456789\n", "", "wifi.password: give it"),
        ("0123456789\n  country: NO\n  security: wpa3", "short\n  country: NO", "8 to 63 bytes"),
        ("url: http://proxy", "url: proxy", "proxy.url: write a URL"),
        ("[example.com,", "['*.example.com',", "covers its subdomains"),
        ("docker.io:", "https://docker.io:", "is not a registry's name"),
        ("https://mirror", "https://me:secret@mirror", "with no login"),
        ("1.20/24", "1.20", "\"192.168.1.20\" is not an address with a prefix length"),
        ("1.20/24", "1.020/24", "is not an address with a prefix length"),
        ("1.20/24", "1.0/24", "is not an address that a host can have"),
        ("192.168.1.20/24", "10.42.0.7/24", "k3s uses 10.42.0.0/16"),
        ("gateway: 192.168.1.1", "gateway: 192.168.2.1", "is not another host in 192.168.1.0/24"),
        ("  gateway", "\tgateway", "line 8 is indented with a tab"),
        ("  gateway", "\u{a0}\u{a0}gateway", "line 8 is indented with a tab or a no-break space"),
        ("eth0", "\"eth0\\nDHCP=yes\"", "is not a name such as eth0"),
        ("shed.example.com", "192.168.1.256", "is not a host name or an IP address"),
        ("time.example.com", "\"a\\n[Link]\"", "is not a host name or an IP address"),
        (":51820", "", "is not a host and a port"),
        (":51820", ":51820\n    allowedIPs: 0.0.0.0/0", "cannot be the default route"),
        ("10.99.0.2/24", "10.99.0.2/32", "list the networks that reach the device"),
        ("MCowBQ", "ssh-ed25519 ", "is not a public key"),
        ("  privateKey", "  #privateKey", "the device needs a key"),
    ] {
        assert!(FULL.contains(right), "{right}");
        let said = read(FULL.replace(right, wrong)).unwrap_err();
        assert!(said.contains(explanation), "{wrong}: {said}");
    }
    for (text, explanation) in [
        ("# nothing\r\n".into(), "has no settings"),
        ("{\\rtf1 name: shed}".into(), "rich text"),
        ("#".repeat(1 << 20), "too large"),
        (format!("name: a\ntlsNames: [{}]", "a,".repeat(65)), "the limit is 64"),
        (format!("name: {}", "[".repeat(50_000)), "line 1"),
    ] {
        let said = read(text).unwrap_err();
        assert!(said.contains(explanation), "{said}");
    }
}

#[test]
fn a_cut_file_never_passes_with_part_of_a_seed() {
    let config = seeded();
    let text = config.to_yaml();
    for end in (text.find("  time:").unwrap() + 3..text.len() - 1).step_by(7) {
        assert!(read(&text[..end]).is_err(), "{end}");
    }
}

#[test]
fn damage_never_panics_and_never_shows_a_secret() {
    let mut config = seeded();
    let key = Key::generate().unwrap();
    config.wireguard.as_mut().unwrap().private_key = Some(key);
    let (text, seed) = (config.to_yaml(), config.seed.clone().unwrap());
    let keys = seed.tls.iter().filter(|(path, _)| path.ends_with(".key")).flat_map(|(_, pem)| pem.lines());
    let mut secrets: Vec<String> = keys.filter(|line| line.len() == 64).map(Into::into).collect();
    secrets.extend([seed.token.clone(), seed.agent_token.clone().unwrap(), key.to_string()]);
    let mut random = fastrand::Rng::with_seed(5);
    let edges: Vec<_> = text.match_indices([':', '\n', ' ']).map(|(at, _)| at).collect();
    for _ in 0..3000 {
        let mut damaged = text.clone();
        let at = edges[random.usize(..edges.len())];
        let insert = random.choice(["", "\n", " ", ": ", "\t", "- ", "\"", "[", "*", "!", "#"]).unwrap();
        damaged.replace_range(at..(at + random.usize(..8)).min(text.len()), insert);
        let said = read(&damaged).map_or_else(|error| error, |config| format!("{config:?}"));
        assert!(secrets.iter().all(|secret| !said.contains(&secret[8..36])), "{said}");
    }
}

#[test]
fn the_file_is_found_under_the_names_that_editors_give_it() {
    let found = |names: &[&str]| {
        let dir = tempfile::tempdir().unwrap();
        names.iter().for_each(|name| fs::write(dir.path().join(name), "").unwrap());
        let path = find(dir.path()).map_err(|error| error.to_string())?;
        Ok::<_, String>(path.map(|path| path.file_name().unwrap().to_str().unwrap().to_owned()))
    };
    let others = ["._hibernal.yaml", "hibernal-error.txt", "hibernal.yaml.bak", "hibernal", "config.txt"];
    assert_eq!(found(&others), Ok(None));
    for name in ["hibernal.yaml", "HIBERNAL.YAML", "Hibernal.yaml.txt", "hibernal.yml", "hibernal.txt"] {
        assert_eq!(found(&[&others[..], &[name]].concat()), Ok(Some(name.into())));
    }
    assert!(found(&["hibernal.yaml", "hibernal.yaml.txt"]).unwrap_err().contains("keep only hibernal.yaml"));
}

#[test]
fn a_joining_device_gets_a_pinned_token_and_no_keys() {
    let first = seeded().seed.unwrap();
    let pin = hibernal_base::Digest::of(first.tls["server-ca.crt"].as_bytes()).hex();
    let [agent, server] = [Role::Agent, Role::Server].map(|role| first.for_joining(role).unwrap());
    assert_eq!(agent.token, format!("K10{pin}::node:{}", first.agent_token.as_ref().unwrap()));
    assert_eq!(server.token, format!("K10{pin}::server:{}", first.token));
    assert_eq!((agent.agent_token, &server.agent_token), (None, &first.agent_token));
    assert!(agent.tls.is_empty() && server.tls.is_empty());
}
