//! A cluster's certificate authorities, and the certificates that they issue.
//!
//! Every certificate is valid from 1970, so no clock is too early for one.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hibernal_base::Digest;
use rcgen::ExtendedKeyUsagePurpose::{self, ClientAuth, ServerAuth};
use rcgen::KeyUsagePurpose::{DigitalSignature, KeyCertSign};
use rcgen::{BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, Issuer, KeyPair};
use yasna::Tag;
use yasna::models::ObjectIdentifier;

use crate::der::{nth, pem_body};
use crate::keys::{Identity, random_bytes};
use crate::{AUTHORITIES, Credential, DAEMON_GROUP, Error, Role, SERVICE_KEY, Seed};

/// Replacing an authority means visiting every device, so it outlasts them.
const AUTHORITY_LIFE: Duration = Duration::from_secs(50 * 365 * 24 * 3600);
const P256: [u64; 7] = [1, 2, 840, 10045, 3, 1, 7];

/// One of a seed's authorities.
pub struct Authority(Issuer<'static, KeyPair>);

impl Authority {
    /// Loads a certificate and key that [`Seed::generate`] made.
    pub fn from_pem(certificate: &str, key: &str) -> Result<Self, Error> {
        let name = common_name(certificate).ok_or_else(|| invalid("an authority's certificate is damaged"))?;
        let key = KeyPair::from_pem(key).map_err(|_| invalid("an authority's key is damaged, or is not PKCS #8"))?;
        Ok(Self(Issuer::new(authority_params(&name), key)))
    }

    /// Issues a certificate that Kubernetes reads as `user` in `group`.
    pub fn client(&self, user: &str, group: Option<&str>, until: SystemTime) -> Result<Identity, Error> {
        let mut params = named(user);
        if let Some(group) = group {
            params.distinguished_name.push(DnType::OrganizationName, group);
        }
        self.issue(params, ClientAuth, until)
    }

    /// Issues a server's certificate for host names and IP addresses.
    pub fn server(&self, hosts: &[String], until: SystemTime) -> Result<Identity, Error> {
        let mut params = named(hosts.first().map_or("server", String::as_str));
        params.subject_alt_names = CertificateParams::new(hosts).map_err(failed)?.subject_alt_names;
        self.issue(params, ServerAuth, until)
    }

    fn issue(
        &self,
        mut params: CertificateParams,
        purpose: ExtendedKeyUsagePurpose,
        until: SystemTime,
    ) -> Result<Identity, Error> {
        params.key_usages = vec![DigitalSignature];
        params.extended_key_usages = vec![purpose];
        params.use_authority_key_identifier_extension = true;
        params.not_after = params.not_before + since_1970(until);
        let key = new_key()?;
        Ok(Identity { certificate: params.signed_by(&key, &self.0).map_err(failed)?.pem(), key: key.serialize_pem() })
    }
}

impl Seed {
    /// Makes the secrets of a new cluster, for its first server.
    pub fn generate(cluster: &str, now: SystemTime) -> Result<Self, Error> {
        let mut tls = BTreeMap::from([(SERVICE_KEY.into(), service_key()?)]);
        for name in AUTHORITIES {
            let mut params = authority_params(&format!("{name}@{cluster:.40}"));
            params.not_after = params.not_before + since_1970(now + AUTHORITY_LIFE);
            let key = new_key()?;
            // The library ends lines as the system does, and a token pins a certificate's very bytes.
            let certificate = params.self_signed(&key).map_err(failed)?.pem().replace('\r', "");
            tls.insert(format!("{name}.crt"), certificate);
            tls.insert(format!("{name}.key"), key.serialize_pem().replace('\r', ""));
        }
        let password = || random_bytes().map(hex::encode);
        Ok(Self {
            time: since_1970(now).as_secs(),
            token: password()?,
            agent_token: Some(password()?),
            tls,
            daemon: None,
        })
    }

    /// The seed for a device that joins the cluster whose first server has this one.
    pub fn for_joining(&self, role: Role) -> Result<Self, Error> {
        let authority = Digest::of(self.file("server-ca.crt")?.as_bytes()).hex();
        let agent_token = self.agent_token.clone();
        let (login, agent_token) = match role {
            Role::Agent => {
                (format!("node:{}", agent_token.ok_or_else(|| invalid("the seed has no agentToken"))?), None)
            }
            Role::Single | Role::Server => (format!("server:{}", self.token), agent_token),
        };
        let token = format!("K10{authority}::{login}");
        Ok(Self { time: self.time, token, agent_token, tls: BTreeMap::new(), daemon: None })
    }

    /// A new credential for the `hibernald` of `node`. It lasts as long as the authority: a node that has been in a
    /// box or cut off for years could not renew it, and no jump of the clock may end it.
    pub fn daemon_credential(&self, node: &str, now: SystemTime) -> Result<Credential, Error> {
        let (user, until) = (daemon_user(node), now + AUTHORITY_LIFE);
        let Identity { certificate, key } = self.authority("client-ca")?.client(&user, Some(DAEMON_GROUP), until)?;
        Ok(Credential { server_authority: self.file("server-ca.crt")?.into(), certificate, key })
    }

    /// One of the [`AUTHORITIES`].
    pub fn authority(&self, name: &str) -> Result<Authority, Error> {
        Authority::from_pem(self.file(&format!("{name}.crt"))?, self.file(&format!("{name}.key"))?)
    }

    /// The text of a file under `server/tls`.
    pub fn file(&self, path: &str) -> Result<&str, Error> {
        self.tls.get(path).map(String::as_str).ok_or_else(|| invalid(&format!("the seed has no {path}")))
    }
}

/// Who the `hibernald` of `node` is to the API server.
pub fn daemon_user(node: &str) -> String {
    format!("hibernald:{node}")
}

fn new_key() -> Result<KeyPair, Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).map_err(failed)
}

/// A P-256 key in SEC 1 form: kube-apiserver finds no public key in a PKCS #8 file unless it is RSA.
fn service_key() -> Result<String, Error> {
    let pair = new_key()?;
    let secret = yasna::parse_der(pair.serialized_der(), |document| nth(document, 2))
        .and_then(|wrapped| yasna::parse_der(&wrapped, |field| field.read_bytes()))
        .and_then(|key| yasna::parse_der(&key, |key| nth(key, 1)))
        .map_err(failed)?;
    let der = yasna::construct_der(|writer| {
        writer.write_sequence(|fields| {
            let public = pair.public_key_raw();
            fields.next().write_u8(1);
            fields.next().write_der(&secret);
            fields.next().write_tagged(Tag::context(0), |curve| curve.write_oid(&ObjectIdentifier::from_slice(&P256)));
            fields.next().write_tagged(Tag::context(1), |point| point.write_bitvec_bytes(public, public.len() * 8));
        });
    });
    let lines: Vec<_> = der.chunks(48).map(|line| BASE64_STANDARD.encode(line)).collect();
    Ok(format!("-----BEGIN EC PRIVATE KEY-----\n{}\n-----END EC PRIVATE KEY-----\n", lines.join("\n")))
}

/// The name of a certificate whose subject is just that.
fn common_name(certificate: &str) -> Option<String> {
    let signed = yasna::parse_der(&pem_body(certificate)?, |certificate| nth(certificate, 0)).ok()?;
    let subject = yasna::parse_der(&signed, |signed| nth(signed, 5)).ok()?;
    let part = yasna::parse_der(&subject, |subject| nth(subject, 0)).ok()?;
    let name = yasna::parse_der(&part, |part| part.collect_set_of(|attribute| nth(attribute, 1))).ok()?.pop()?;
    yasna::parse_der(&name, |name| name.read_utf8string()).ok()
}

fn authority_params(name: &str) -> CertificateParams {
    let mut params = named(name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![DigitalSignature, KeyCertSign];
    params
}

fn named(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.not_before = rcgen::date_time_ymd(1970, 1, 1);
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params
}

fn since_1970(time: SystemTime) -> Duration {
    Duration::from_secs(time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs())
}

fn invalid(problem: &str) -> Error {
    Error::Invalid(problem.into())
}

fn failed(cause: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("cannot make a certificate or a key: {cause}"))
}
