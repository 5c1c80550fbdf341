//! Whom a certificate names, as Kubernetes reads it.

use rustls::pki_types::CertificateDer;

/// The subject's common name; the last, if it has several.
pub fn user(certificate: &CertificateDer<'_>) -> Option<String> {
    attributes(certificate, [2, 5, 4, 3])?.pop()
}

/// The subject's organisations.
pub fn groups(certificate: &CertificateDer<'_>) -> Vec<String> {
    attributes(certificate, [2, 5, 4, 10]).unwrap_or_default()
}

fn attributes(certificate: &CertificateDer<'_>, wanted: [u64; 4]) -> Option<Vec<String>> {
    let fields = |der: &[u8]| yasna::parse_der(der, |reader| reader.collect_sequence_of(|field| field.read_der())).ok();
    // Version, serial number, algorithm, issuer, validity, subject. A handshake accepts only version 3.
    let subject = fields(fields(certificate)?.first()?)?.into_iter().nth(5)?;
    let mut found = Vec::new();
    yasna::parse_der(&subject, |reader| {
        reader.read_sequence_of(|names| {
            names.read_set_of(|attribute| {
                attribute.read_sequence(|pair| {
                    let (kind, value) = (pair.next().read_oid()?, pair.next().read_tagged_der()?);
                    if kind.components() == &wanted {
                        found.push(String::from_utf8_lossy(value.value()).into_owned());
                    }
                    Ok(())
                })
            })
        })
    })
    .ok()?;
    Some(found)
}
