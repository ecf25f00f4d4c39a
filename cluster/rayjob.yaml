# A run on Kubernetes, with the KubeRay operator installed. Build cluster/Dockerfile, push it to
# where your cluster pulls from, and put its name in the three `image` lines. Then:
#
#     kubectl apply --filename cluster/volume.yaml --filename cluster/rayjob.yaml
#     kubectl logs --follow job/distrl
#     kubectl exec HEAD_POD -- distrl scale /runs/atari 64
#
# The head has the GPU and the volume, and so the driver, the learner and the shards. Actors run on
# spot nodes, which the autoscaler adds while actors wait. A retry resumes the run. To submit it
# again, first run `kubectl delete --filename cluster/rayjob.yaml`, which keeps the volume.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: distrl
spec:
  entrypoint: >-
    distrl train atari --resume run_dir=/runs/atari actors.count=32 actors.envs_each=4
    learner.device=cuda cluster.stable_labels.tier=stable cluster.wait_seconds=900
  backoffLimit: 10
  shutdownAfterJobFinishes: true
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      containers:
        - name: submitter
          image: distrl:latest
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    headGroupSpec:
      labels:
        tier: stable
      rayStartParams:
        # Ray gives one CPU to the learner. The rest are the driver's and the shards'.
        num-cpus: "1"
        disable-usage-stats: "true"
      template:
        spec:
          # Lets the pod's first process reap what killed actors leave.
          shareProcessNamespace: true
          containers:
            - name: head
              image: distrl:latest
              env:
                # `ray job stop` would otherwise kill the driver 3 s into its last checkpoint.
                - name: RAY_JOB_STOP_WAIT_TIME_S
                  value: "60"
              resources:
                limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}
              volumeMounts:
                - {name: runs, mountPath: /runs}
          volumes:
            - name: runs
              persistentVolumeClaim:
                claimName: distrl-runs
    workerGroupSpecs:
      - groupName: actors
        minReplicas: 0
        maxReplicas: 16
        rayStartParams: {}
        template:
          spec:
            shareProcessNamespace: true
            # Your provider's label and taint for spot nodes go here.
            nodeSelector:
              capacity: spot
            tolerations:
              - {key: capacity, value: spot, effect: NoSchedule}
            containers:
              - name: worker
                image: distrl:latest
                resources:
                  limits: {cpu: "8", memory: 8Gi}
