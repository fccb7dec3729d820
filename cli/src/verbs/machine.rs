//! The flags that give a guest its size and its drives.

use clap::Args;
use hotbed_protocol::api::{AttachedDrive, DriveSource};

const UNITS: [(&str, u32); 4] = [("", 0), ("m", 0), ("g", 10), ("t", 20)];

#[derive(Args)]
#[command(next_help_heading = "Size")]
pub(super) struct Size {
    /// The number of vCPUs
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..))]
    pub(super) cpus: Option<u32>,
    /// The RAM: MiB, or a size such as 4GiB
    #[arg(long, value_name = "SIZE", value_parser = mebibytes)]
    pub(super) memory: Option<u32>,
    /// The root disk: MiB, or a size such as 50GiB
    #[arg(long, value_name = "SIZE", value_parser = mebibytes)]
    pub(super) disk: Option<u32>,
}

/// `G` and `GB` mean GiB, as they do for Docker.
pub(super) fn mebibytes(text: &str) -> Result<u32, &'static str> {
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let unit = unit.trim_start().to_ascii_lowercase();
    let is_meant = |name: &str| {
        unit.strip_prefix(name).is_some_and(|rest| rest.is_empty() || (!name.is_empty() && matches!(rest, "b" | "ib")))
    };
    let shift = UNITS.iter().find(|(name, _)| is_meant(name));
    let size = shift.and_then(|(_, shift)| number.parse::<u32>().ok()?.checked_mul(1 << shift));
    size.filter(|size| *size > 0).ok_or("expected whole MiB from 1 up, or a size such as 512MiB or 4GiB")
}

/// `IMAGE[,OPTION...]`. Its id is empty unless one is given.
pub(super) fn drive(text: &str) -> Result<AttachedDrive, String> {
    let mut fields = text.split(',');
    let image = fields.next().filter(|image| !image.is_empty() && !image.contains('='));
    let source = DriveSource { image: image.ok_or("expected an image's name first")?.into() };
    let (drive_id, read_only, mount_path, sub_path, disk_size_mb) = Default::default();
    let mut drive = AttachedDrive { drive_id, source, read_only, mount_path, sub_path, disk_size_mb };
    for field in fields {
        match field.split_once('=') {
            None if matches!(field, "ro" | "rw") => drive.read_only = Some(field == "ro"),
            Some(("at", path)) => drive.mount_path = Some(path.into()),
            Some(("from", path)) => drive.sub_path = Some(path.trim_start_matches('/').into()),
            Some(("id", id)) => drive.drive_id = id.into(),
            Some(("size", size)) => drive.disk_size_mb = Some(mebibytes(size)?),
            _ => return Err(format!("{field:?} is not one of at=DIR, from=DIR, id=NAME, size=SIZE, ro and rw")),
        }
    }
    Ok(drive)
}

/// Calls those with no id `drive1`, `drive2` and so on, by their place.
pub(super) fn named(mut drives: Vec<AttachedDrive>) -> Option<Vec<AttachedDrive>> {
    for (number, drive) in (1..).zip(&mut drives).filter(|(_, drive)| drive.drive_id.is_empty()) {
        drive.drive_id = format!("drive{number}");
    }
    Some(drives).filter(|drives| !drives.is_empty())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_size_is_mebibytes_unless_it_names_its_unit() {
        let sizes = ["512", "512m", "512 MiB", "2G", "2gb", "2GiB", "1TiB"].map(mebibytes);
        assert_eq!(sizes, [512, 512, 512, 2048, 2048, 2048, 1 << 20].map(Ok));
        for text in ["", "0", "-1", "1.5G", "G", "512b", "512KiB", "2Gi", "4096TiB", "5é"] {
            assert!(mebibytes(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn a_drive_is_an_image_and_options() {
        let drives =
            ["h.io:5000/a:1,at=/data,from=/srv,rw,size=1GiB,id=data", "tools"].map(|text| drive(text).unwrap());
        let first = json!({
            "driveID": "data", "source": {"image": "h.io:5000/a:1"}, "readOnly": false, "mountPath": "/data",
            "subPath": "srv", "diskSizeMB": 1024,
        });
        assert_eq!(json!(named(drives.into())), json!([first, {"driveID": "drive2", "source": {"image": "tools"}}]));
        for text in ["", "at=/data", "a,", "a,wr", "a,size=big"] {
            assert!(drive(text).is_err(), "{text:?}");
        }
    }
}
