//! Throwaway certificate authorities.

use std::fs;
use std::path::Path;

use anyhow::Result;
use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, IsCa, KeyPair, SigningKey,
};

/// A certificate and its private key.
pub struct Identity {
    /// The certificate, in PEM.
    pub certificate: String,
    /// The PKCS #8 key, in PEM.
    pub key: String,
}

impl Identity {
    /// Writes `NAME.crt` and `NAME.key` into `dir`.
    pub fn write(&self, dir: &Path, name: &str) -> Result<()> {
        fs::write(dir.join(format!("{name}.crt")), &self.certificate)?;
        Ok(fs::write(dir.join(format!("{name}.key")), &self.key)?)
    }
}

/// A self-signed certificate authority.
pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    /// Makes an authority with a new key.
    pub fn new(name: &str) -> Result<Self> {
        let mut params = named(name, &[])?;
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Ok(Self(CertifiedIssuer::self_signed(params, KeyPair::generate()?)?))
    }

    /// The authority's own certificate and key.
    pub fn identity(&self) -> Identity {
        Identity { certificate: self.0.pem(), key: self.0.key().serialize_pem() }
    }

    /// Issues a client certificate, which Kubernetes reads as `user` in `group`.
    pub fn client(&self, user: &str, group: Option<&str>) -> Result<Identity> {
        let mut params = named(user, &[])?;
        if let Some(group) = group {
            params.distinguished_name.push(DnType::OrganizationName, group);
        }
        params.extended_key_usages = vec![ClientAuth];
        self.issue(&params)
    }

    /// [`client`](Self::client), as X.509 v1: with no version and no extensions.
    pub fn old_client(&self, user: &str) -> Result<Identity> {
        let key = KeyPair::generate()?;
        let parts = |der: &[u8]| yasna::parse_der(der, |reader| reader.collect_sequence_of(|part| part.read_der()));
        let certificate = parts(named(user, &[])?.signed_by(&key, &self.0)?.der())?;
        let fields = parts(&certificate[0])?;
        let signed = yasna::construct_der(|out| {
            out.write_sequence(|out| fields[1..7].iter().for_each(|it| out.next().write_der(it)))
        });
        let signature = self.0.key().sign(&signed)?;
        let der = yasna::construct_der(|out| {
            out.write_sequence(|out| {
                [&signed, &certificate[1]].iter().for_each(|part| out.next().write_der(part));
                out.next().write_bitvec_bytes(&signature, 8 * signature.len());
            })
        });
        Ok(Identity { certificate: pem::encode(&pem::Pem::new("CERTIFICATE", der)), key: key.serialize_pem() })
    }

    /// Issues a server certificate for host names and IP addresses.
    pub fn server(&self, hosts: &[&str]) -> Result<Identity> {
        let mut params = named("server", hosts)?;
        params.extended_key_usages = vec![ServerAuth];
        self.issue(&params)
    }

    fn issue(&self, params: &CertificateParams) -> Result<Identity> {
        let key = KeyPair::generate()?;
        Ok(Identity { certificate: params.signed_by(&key, &self.0)?.pem(), key: key.serialize_pem() })
    }
}

fn named(name: &str, hosts: &[&str]) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(hosts.iter().map(ToString::to_string).collect::<Vec<_>>())?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    Ok(params)
}
