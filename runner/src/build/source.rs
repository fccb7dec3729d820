//! Opening the image that an order names.

use std::sync::Arc;

use hotbed_images::oci::Image;
use hotbed_protocol::node::ImageSource;

use super::Job;
use crate::error::{Error, blocking};

pub(super) async fn open(job: &Job, source: &ImageSource) -> Result<Arc<Image>, Error> {
    let (works, scratch) = (&job.node.works, job.node.works.scratch.clone());
    let image = match source {
        ImageSource::Registry { reference, credentials, trusted } => {
            job.log.info(&format!("Looking up {reference}")).await;
            works.registries.open(reference, credentials.as_ref(), *trusted).await?
        }
        ImageSource::Upload(hash) => {
            let archive = job.upload(hash).await?;
            blocking(move || Image::from_archive(archive, &scratch)).await?
        }
        ImageSource::Path(path) => {
            let path = path.clone();
            blocking(move || Image::from_path(&path, &scratch)).await?
        }
    };
    job.log.info(&format!("The image is {}", image.digest)).await;
    Ok(Arc::new(image))
}
