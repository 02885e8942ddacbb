//! The little that admission must know even of a pod past every limit. Reading it takes no more
//! memory than the pod's text, however many items its lists have.

use std::{
    fmt::{self, Write},
    marker::PhantomData,
};

use serde::{
    Deserialize, Deserializer,
    de::{IgnoredAny, SeqAccess, Visitor},
};

use crate::image::pod::lenient;

lenient! {
    /// A pod's images, and the number of its node selector terms.
    pub struct PodOutline {
        spec: SpecOutline,
    }

    struct SpecOutline {
        init_containers: ImageNames<ContainerOutline>,
        containers: ImageNames<ContainerOutline>,
        ephemeral_containers: ImageNames<ContainerOutline>,
        volumes: ImageNames<VolumeOutline>,
        affinity: AffinityOutline,
    }

    struct ContainerOutline {
        image: String,
    }

    struct VolumeOutline {
        image: Option<VolumeImage>,
    }

    struct VolumeImage {
        reference: String,
    }

    struct AffinityOutline {
        node_affinity: NodeAffinityOutline,
    }

    struct NodeAffinityOutline {
        required_during_scheduling_ignored_during_execution: SelectorOutline,
    }

    struct SelectorOutline {
        node_selector_terms: Vec<IgnoredAny>,
    }
}

impl PodOutline {
    pub fn names_same_images(&self, other: &Self) -> bool {
        self.images() == other.images()
    }

    pub fn terms(&self) -> usize {
        let affinity = &self.spec.affinity.node_affinity;
        affinity.required_during_scheduling_ignored_during_execution.node_selector_terms.len()
    }

    fn images(&self) -> [&str; 4] {
        let SpecOutline { init_containers, containers, ephemeral_containers, volumes, .. } =
            &self.spec;
        [&init_containers.0, &containers.0, &ephemeral_containers.0, &volumes.0]
    }
}

/// The images of a list of `T`, in one text. Each follows its length.
#[derive(Clone, Default)]
struct ImageNames<T>(String, PhantomData<T>);

trait NamesImage {
    fn image(self) -> Option<String>;
}

impl NamesImage for ContainerOutline {
    fn image(self) -> Option<String> {
        Some(self.image)
    }
}

impl NamesImage for VolumeOutline {
    fn image(self) -> Option<String> {
        self.image.map(|image| image.reference)
    }
}

impl<'de, T: Deserialize<'de> + NamesImage> Deserialize<'de> for ImageNames<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self(String::new(), PhantomData))
    }
}

impl<'de, T: Deserialize<'de> + NamesImage> Visitor<'de> for ImageNames<T> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(item) = items.next_element::<T>()? {
            if let Some(image) = item.image() {
                _ = write!(self.0, "{}:{image}", image.len());
            }
        }
        Ok(self)
    }
}
