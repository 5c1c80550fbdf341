//! The settings of wpa_supplicant. The network's name and password are written in hex, so no text is special.

use std::num::NonZeroU32;

use hibernal_config::{Security, WiFi};
use ring::pbkdf2;

/// `hibernal-wifi@.service` starts only if this exists.
pub(crate) const FILE: &str = "run/hibernal/wifi.conf";

pub(crate) fn supplicant(WiFi { ssid, password, country, security }: &WiFi) -> String {
    let wpa2 = |password| format!("psk={}\n", hex::encode(shared_key(ssid, password)));
    let wpa3 = |password| format!("sae_password={}\n", hex::encode(password));
    // `ieee80211w` protects management frames: 1 if the network can, and 2 always.
    let login = match (password.as_deref(), security) {
        (None, _) => "key_mgmt=NONE\n".into(),
        (Some(it), Security::Auto) => {
            format!("key_mgmt=SAE WPA-PSK WPA-PSK-SHA256\nieee80211w=1\n{}{}", wpa2(it), wpa3(it))
        }
        (Some(it), Security::Wpa2) => format!("key_mgmt=WPA-PSK WPA-PSK-SHA256\nieee80211w=1\n{}", wpa2(it)),
        (Some(it), Security::Wpa3) => format!("key_mgmt=SAE\nieee80211w=2\n{}", wpa3(it)),
    };
    // `sae_pwe` allows both of WPA3's ways to derive a key, and `scan_ssid` finds a hidden network too.
    let (country, ssid) = (country.to_ascii_uppercase(), hex::encode(ssid));
    format!("country={country}\nsae_pwe=2\nnetwork={{\nssid={ssid}\nscan_ssid=1\n{login}}}\n")
}

/// What WPA2 makes of a password.
fn shared_key(ssid: &str, password: &str) -> [u8; 32] {
    const ROUNDS: NonZeroU32 = NonZeroU32::new(4096).unwrap();
    let mut key = [0; 32];
    pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA1, ROUNDS, ssid.as_bytes(), password.as_bytes(), &mut key);
    key
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(ssid: &str, password: Option<&str>, security: Security) -> String {
        supplicant(&WiFi { ssid: ssid.into(), password: password.map(Into::into), country: "de".into(), security })
    }

    #[test]
    fn the_key_is_that_of_the_standards_example() {
        let key = "psk=f42c6fc52df0ebef9ebb4b90b38a5f902e83fe1b135a70e23aed762e9710a12e\n";
        assert!(settings("IEEE", Some("password"), Security::Wpa2).contains(key));
    }

    #[test]
    fn only_the_chosen_kinds_are_offered_and_no_text_gets_into_the_file() {
        let text = "\"\n}\nnetwork={ #x";
        for (password, security, kinds) in [
            (None, Security::Auto, "NONE"),
            (Some(text), Security::Auto, "SAE WPA-PSK WPA-PSK-SHA256"),
            (Some(text), Security::Wpa2, "WPA-PSK WPA-PSK-SHA256"),
            (Some(text), Security::Wpa3, "SAE"),
        ] {
            let file = settings(text, password, security);
            assert!(file.starts_with("country=DE\n") && file.contains(&format!("\nkey_mgmt={kinds}\n")), "{file}");
            assert!(!file.contains(['"', '#']) && file.matches("network={").count() == 1, "{file}");
        }
    }
}
