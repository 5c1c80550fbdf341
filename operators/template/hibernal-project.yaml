# Settings for hibernal build, push and dev. Paths start from this folder.
name: "my-operator"

# The files, and folders of files, whose objects go into the bundle.
#manifests: [deploy]

# The key that signs the bundle. By default the fleet's, if there is a folder named fleet here or one level up.
#key: ../fleet/signing.key

# Native code to put into the bundle. A small board cannot compile a Go module itself.
#precompile: [aarch64, x86_64]
