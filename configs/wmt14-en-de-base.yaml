# The paper's base model on WMT14 English-German. It downloads 1.7 GB. The full run has not been made.
extends: base
score: {tokenised: compound-split}
data:
  source_lang: en
  target_lang: de
  train:
    - source:
        url: http://www.statmt.org/wmt13/training-parallel-europarl-v7.tgz
        sha256: 0224c7c710c8a063dfd893b0cc0830202d61f4c75c17eb8e31836103d27d96e7
        name: wmt14/training-parallel-europarl-v7.tgz
        member: training/europarl-v7.de-en.en
      target:
        url: http://www.statmt.org/wmt13/training-parallel-europarl-v7.tgz
        sha256: 0224c7c710c8a063dfd893b0cc0830202d61f4c75c17eb8e31836103d27d96e7
        name: wmt14/training-parallel-europarl-v7.tgz
        member: training/europarl-v7.de-en.de
    - source:
        url: http://www.statmt.org/wmt13/training-parallel-commoncrawl.tgz
        sha256: c7a74e2ea01ac6c920123108627e35278d4ccb5701e15428ffa34de86fa3a9e5
        name: wmt14/training-parallel-commoncrawl.tgz
        member: commoncrawl.de-en.en
      target:
        url: http://www.statmt.org/wmt13/training-parallel-commoncrawl.tgz
        sha256: c7a74e2ea01ac6c920123108627e35278d4ccb5701e15428ffa34de86fa3a9e5
        name: wmt14/training-parallel-commoncrawl.tgz
        member: commoncrawl.de-en.de
    - source:
        url: http://www.statmt.org/wmt14/training-parallel-nc-v9.tgz
        sha256: cb8953f292298e6877ae433c98912b927cb0766b303f4540512ddd286c748485
        name: wmt14/training-parallel-nc-v9.tgz
        member: training/news-commentary-v9.de-en.en
      target:
        url: http://www.statmt.org/wmt14/training-parallel-nc-v9.tgz
        sha256: cb8953f292298e6877ae433c98912b927cb0766b303f4540512ddd286c748485
        name: wmt14/training-parallel-nc-v9.tgz
        member: training/news-commentary-v9.de-en.de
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
      member: test/newstest2013-src.de.sgm
  test:
    newstest2014:   # all 3,003 sentences: sacreBLEU's wmt14/full
      source:
        url: https://statmt.org/wmt14/test-full.tgz
        md5: a8cd784e006feb32ac6f3d9ec7eb389a
        name: wmt14/test-full.tgz
        member: test-full/newstest2014-deen-src.en.sgm
      target:
        url: https://statmt.org/wmt14/test-full.tgz
        md5: a8cd784e006feb32ac6f3d9ec7eb389a
        name: wmt14/test-full.tgz
        member: test-full/newstest2014-deen-ref.de.sgm
