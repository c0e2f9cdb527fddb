/* The string formats, as regular expressions. Where validators disagree, as about leap seconds and
 * quoted e-mail addresses, a format leaves out the strings in dispute. */
#include "text/grammar/schema/compiler.h"

/* RFC 3339 */
#define LEAP_YEAR "(\\d\\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
#define YEAR "([1-9]\\d{3}|0[1-9]\\d\\d|00[1-9]\\d|000[1-9])"
#define DATE                                                                                       \
    "(" YEAR "-((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|"                    \
    "(0[13578]|1[02])-31)|" LEAP_YEAR "-02-29)"
#define HOUR_MINUTE "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME HOUR_MINUTE ":[0-5]\\d(\\.\\d{1,9})?([Zz]|[+-]" HOUR_MINUTE ")"
#define COUNT "\\d{1,9}"
#define DURATION_TIME "T(" COUNT "H(" COUNT "M(" COUNT "S)?)?|" COUNT "M(" COUNT "S)?|" COUNT "S)"
#define DURATION_DATE "(" COUNT "Y(" COUNT "M(" COUNT "D)?)?|" COUNT "M(" COUNT "D)?|" COUNT "D)"
#define DURATION "P(" DURATION_DATE "(" DURATION_TIME ")?|" DURATION_TIME "|" COUNT "W)"

/* RFC 3986 */
#define HEX "[0-9A-Fa-f]"
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define IPV4 "(" OCTET "\\.){3}" OCTET
#define H16 HEX "{1,4}"
#define H16S(count) "(" H16 ":){" #count "}"
#define UP_TO(count) "(" H16 "(:" H16 "){0," #count "})?::"
#define IPV6                                                                                       \
    "((" H16S(6) "|::" H16S(5) "|" UP_TO(0) H16S(4) "|" UP_TO(1) H16S(3) "|" UP_TO(2)              \
        H16S(2) "|" UP_TO(3) H16S(1) "|" UP_TO(4) ")(" H16 ":" H16 "|" IPV4 ")|" UP_TO(5) H16      \
        "|" UP_TO(6) ")"
#define URI_CHARACTER(more) "([A-Za-z0-9._~!$&'()*+,;=" more "-]|%" HEX HEX ")"
#define HOST(more) "(\\[" IPV6 "\\]|" URI_CHARACTER(more) "*)"
#define AUTHORITY(more) "(" URI_CHARACTER(":" more) "*@)?" HOST(more) "(:\\d{0,5})?"
#define SEGMENTS(more) "(/" URI_CHARACTER(":@" more) "*)*"
/* A path without a root. Its first segment has the characters `first`. */
#define ROOTLESS_PATH(first, more) URI_CHARACTER(first more) "+" SEGMENTS(more)
#define NETWORK_PATH(more) "//" AUTHORITY(more) SEGMENTS(more)
#define ABSOLUTE_PATH(more) "/(" ROOTLESS_PATH(":@", more) ")?"
#define PATH(first, more) NETWORK_PATH(more) "|" ABSOLUTE_PATH(more) "|" ROOTLESS_PATH(first, more)
#define QUERY(more) URI_CHARACTER(":@/?" more) "*" /* or a fragment */
#define URI_BODY(first, more) "(" PATH(first, more) ")?(\\?" QUERY(more) ")?(#" QUERY(more) ")?"
#define URI(more) "[A-Za-z][A-Za-z0-9+.-]*:" URI_BODY(":@", more)
#define URI_REFERENCE(more) URI(more) "|" URI_BODY("@", more)
#define INTERNATIONAL "\\u00a0-\\ud7ff\\uf900-\\ufdcf\\ufdf0-\\uffef"

/* RFC 1123 and RFC 5321 */
#define LABEL "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
#define HOSTNAME LABEL "(\\." LABEL ")*"
#define ATOM "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
#define EMAIL ATOM "(\\." ATOM ")*@(" LABEL "\\.)+" LABEL

#define UUID(version, variant)                                                                     \
    HEX "{8}-" HEX "{4}-" version HEX "{3}-" variant HEX "{3}-" HEX "{12}"
#define JSON_POINTER "(/([^/~]|~[01])*)*"
#define VARIABLE "\\w+(\\.\\w+)*(:[1-9]\\d{0,3}|\\*)?"
#define URI_TEMPLATE                                                                               \
    "([!#$&(-;=?-\\[\\]_a-z~]|%" HEX HEX "|\\{[+#./;?&]?" VARIABLE "(," VARIABLE ")*\\})*"
#define BASE64 "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}(==|[A-Za-z0-9+/]=))?"

static const struct {
    const char *name;
    const char *pattern; /* NULL if the format cannot be enforced */
    int most_characters; /* 0 for no limit */
} formats[] = {
    {"date", DATE, 0},
    {"time", TIME, 0},
    {"date-time", DATE "[Tt]" TIME, 0},
    {"duration", DURATION, 0},
    {"email", EMAIL, 0},
    {"idn-email", EMAIL, 0},
    {"hostname", HOSTNAME, 253},
    {"idn-hostname", "(?!.*--)" HOSTNAME, 253},
    {"ipv4", IPV4, 0},
    {"ipv6", IPV6, 0},
    {"uri", URI(""), 0},
    {"uri-reference", URI_REFERENCE(""), 0},
    {"iri", URI(INTERNATIONAL), 0},
    {"iri-reference", URI_REFERENCE(INTERNATIONAL), 0},
    {"uri-template", URI_TEMPLATE, 0},
    {"uuid", UUID(HEX, HEX), 0},
    {"json-pointer", JSON_POINTER, 0},
    {"relative-json-pointer", "(0|[1-9]\\d{0,8})(#|" JSON_POINTER ")", 0},
    {"regex", NULL, 0},
    /* From pydantic. */
    {"base64", BASE64, 0},
    {"ipvanyaddress", IPV4 "|" IPV6, 0},
    {"uuid1", UUID("1", "[89ABab]"), 0},
    {"uuid3", UUID("3", "[89ABab]"), 0},
    {"uuid4", UUID("4", "[89ABab]"), 0},
    {"uuid5", UUID("5", "[89ABab]"), 0},
    {"uuid7", UUID("7", "[89ABab]"), 0},
};

ls_rule ls_strings_of_format(ls_schema_compiler *compiler, const char *format) {
    int i = 0;
    while (i < LS_COUNT(formats) && strcmp(format, formats[i].name) != 0)
        i++;
    if (i == LS_COUNT(formats))
        return compiler->any_text;
    if (!formats[i].pattern) {
        ls_schema_fail(compiler, compiler->keyword, "is \"%s\", which cannot be enforced", format);
        return LS_RULE_NOTHING;
    }
    ls_rule strings = ls_read_pattern(compiler, ls_span_of(formats[i].pattern), LS_REGEX_WHOLE);
    int most = formats[i].most_characters ? formats[i].most_characters : LS_UNBOUNDED;
    return ls_common_texts(compiler, strings, ls_rule_any_text(compiler->builder, 0, most));
}
