# The disk that holds the runs of rayjob.yaml. Apply it once:
#
#     kubectl apply --filename cluster/volume.yaml
#
# It has a file of its own, so that deleting the job leaves the runs.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: distrl-runs
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 50Gi
