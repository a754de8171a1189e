"""Tensor types that the gguf package does not know, so that an error can name them."""

_IK = {  # ik_llama.cpp's own
    **{133: "Q6_0", 134: "IQ1_BN", 135: "IQ2_BN", 151: "Q8_KV"},
    **{137: "IQ2_K", 138: "IQ3_K", 139: "IQ4_K", 140: "IQ5_K", 141: "IQ6_K", 157: "IQ2_KL"},
    **{145: "IQ2_KS", 156: "IQ3_KS", 144: "IQ4_KS", 152: "IQ5_KS", 146: "IQ4_KSS"},
    **{158: "IQ1_KT", 153: "IQ2_KT", 154: "IQ3_KT", 155: "IQ4_KT"},
    # These interleave 4, 8 or 16 rows.
    **{202: "Q4_0_R8", 206: "Q5_0_R4", 233: "Q6_0_R4", 208: "Q8_0_R8", 230: "BF16_R16", 353: "MXFP4_R8"},
    **{210: "Q2_K_R4", 211: "Q3_K_R4", 212: "Q4_K_R4", 213: "Q5_K_R4", 214: "Q6_K_R4"},
    **{219: "IQ1_S_R4", 229: "IQ1_M_R4", 216: "IQ2_XXS_R4", 217: "IQ2_XS_R4", 222: "IQ2_S_R4", 335: "IQ2_BN_R4"},
    **{218: "IQ3_XXS_R4", 221: "IQ3_S_R4", 220: "IQ4_NL_R4", 223: "IQ4_XS_R8"},
    **{337: "IQ2_K_R4", 338: "IQ3_K_R4", 339: "IQ4_K_R4", 340: "IQ5_K_R4", 344: "IQ4_KS_R4", 352: "IQ5_KS_R4"},
    **{397: "Q8_K_R16", 398: "Q8_KV_R8", 399: "Q8_K_R8"},
}
_DROPPED = {31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8"}


def why_unsupported(number: int) -> str:
    """The rest of a sentence that begins with a tensor's name."""
    remedy = "Choose a file in one of llama.cpp's types, such as Q4_K_M or IQ4_XS."
    if number in _IK:
        return f"is {_IK[number]}, a type that only ik_llama.cpp reads. {remedy}"
    if number in _DROPPED:
        return f"is {_DROPPED[number]}, a type that llama.cpp has dropped. {remedy}"
    return f"has type {number}: that quantization is not supported."
