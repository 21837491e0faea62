# The paper's big model on WMT14 English-French. It downloads 6.6 GB. The full run has not been made.
extends: big
model: {dropout: 0.1}
score: {tokenised: compound-split}
data:
  vocab_size: 32000
  source_lang: en
  target_lang: fr
  train:
    - source:
        url: http://www.statmt.org/wmt13/training-parallel-europarl-v7.tgz
        sha256: 0224c7c710c8a063dfd893b0cc0830202d61f4c75c17eb8e31836103d27d96e7
        name: wmt14/training-parallel-europarl-v7.tgz
        member: training/europarl-v7.fr-en.en
      target:
        url: http://www.statmt.org/wmt13/training-parallel-europarl-v7.tgz
        sha256: 0224c7c710c8a063dfd893b0cc0830202d61f4c75c17eb8e31836103d27d96e7
        name: wmt14/training-parallel-europarl-v7.tgz
        member: training/europarl-v7.fr-en.fr
    - source:
        url: http://www.statmt.org/wmt13/training-parallel-commoncrawl.tgz
        sha256: c7a74e2ea01ac6c920123108627e35278d4ccb5701e15428ffa34de86fa3a9e5
        name: wmt14/training-parallel-commoncrawl.tgz
        member: commoncrawl.fr-en.en
      target:
        url: http://www.statmt.org/wmt13/training-parallel-commoncrawl.tgz
        sha256: c7a74e2ea01ac6c920123108627e35278d4ccb5701e15428ffa34de86fa3a9e5
        name: wmt14/training-parallel-commoncrawl.tgz
        member: commoncrawl.fr-en.fr
    - source:
        url: http://www.statmt.org/wmt14/training-parallel-nc-v9.tgz
        sha256: cb8953f292298e6877ae433c98912b927cb0766b303f4540512ddd286c748485
        name: wmt14/training-parallel-nc-v9.tgz
        member: training/news-commentary-v9.fr-en.en
      target:
        url: http://www.statmt.org/wmt14/training-parallel-nc-v9.tgz
        sha256: cb8953f292298e6877ae433c98912b927cb0766b303f4540512ddd286c748485
        name: wmt14/training-parallel-nc-v9.tgz
        member: training/news-commentary-v9.fr-en.fr
    - source:
        url: http://www.statmt.org/wmt13/training-parallel-un.tgz
        sha256: 29141b5c1eba149a94f7a59d3b1a834b2e47fe0f8758d68dcd77a3d3f497ee47
        name: wmt14/training-parallel-un.tgz
        member: un/undoc.2000.fr-en.en
      target:
        url: http://www.statmt.org/wmt13/training-parallel-un.tgz
        sha256: 29141b5c1eba149a94f7a59d3b1a834b2e47fe0f8758d68dcd77a3d3f497ee47
        name: wmt14/training-parallel-un.tgz
        member: un/undoc.2000.fr-en.fr
    - source:
        url: http://www.statmt.org/wmt10/training-giga-fren.tar
        sha256: 3ff8319f6919393520559bfbc7ad6a747ec81b3abc7be9993b338d4b017b4d9a
        name: wmt14/training-giga-fren.tar
        member: giga-fren.release2.fixed.en.gz
      target:
        url: http://www.statmt.org/wmt10/training-giga-fren.tar
        sha256: 3ff8319f6919393520559bfbc7ad6a747ec81b3abc7be9993b338d4b017b4d9a
        name: wmt14/training-giga-fren.tar
        member: giga-fren.release2.fixed.fr.gz
  valid:
    source:
      url: https://statmt.org/wmt13/test.tgz
      md5: 48eca5d02f637af44e85186847141f67
      name: wmt14/test.tgz
      member: test/newstest2013-src.en.sgm
    target:
      url: https://statmt.org/wmt13/test.tgz
      md5: 48eca5d02f637af44e85186847141f67
      name: wmt14/test.tgz
      member: test/newstest2013-src.fr.sgm
  test:
    newstest2014:   # all 3,003 sentences: sacreBLEU's wmt14/full
      source:
        url: https://statmt.org/wmt14/test-full.tgz
        md5: a8cd784e006feb32ac6f3d9ec7eb389a
        name: wmt14/test-full.tgz
        member: test-full/newstest2014-fren-src.en.sgm
      target:
        url: https://statmt.org/wmt14/test-full.tgz
        md5: a8cd784e006feb32ac6f3d9ec7eb389a
        name: wmt14/test-full.tgz
        member: test-full/newstest2014-fren-ref.fr.sgm
