//! The first lines that many examples share. An example asks for them at the end of a `==>` line.

use super::Rule;

const BATCH_SCRIPT: &str = "
 #!/bin/bash
 #SBATCH --nodes=2 --gpus-per-node=8";

const EFA_IMAGE: &str = r"
 FROM nvidia/cuda:12.8.1-devel-ubuntu22.04
 RUN curl -O https://efa-installer.amazonaws.com/aws-efa-installer-1.47.0.tar.gz
 RUN tar -xf aws-efa-installer-*.tar.gz && cd aws-efa-installer && \
     ./efa_installer.sh -y --skip-kmod --skip-limit-conf --no-verify";

const POD_SPEC: &str = "
 apiVersion: batch/v1
 kind: Job
 spec:
   parallelism: 2
   template:
     spec:
       subdomain: train";

impl Rule {
    /// Its example, with the shared lines filled in.
    pub fn diff(&self) -> String {
        let heads =
            [(" <BATCH_SCRIPT>", BATCH_SCRIPT), (" <EFA_IMAGE>", EFA_IMAGE), (" <POD_SPEC>", POD_SPEC)];
        heads.iter().fold(self.example.to_owned(), |diff, (name, lines)| diff.replace(name, lines))
    }
}
