// Names a private member of one of PyTorch's classes. A release that renames it fails to compile.

#ifndef LOWTIDE_RUNTIME_HOOKS_PRIVATE_MEMBER_H_
#define LOWTIDE_RUNTIME_HOOKS_PRIVATE_MEMBER_H_

// Defines `name(object)`, which gives a reference to `object.member`. An explicit instantiation is
// the one place where the language does not check access.
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names.
#define LOWTIDE_PRIVATE_MEMBER(name, Class, member)              \
  auto& name(Class& object);                                     \
  template <auto kMember>                                        \
  struct name##Access {                                          \
    friend auto& name(Class& object) { return object.*kMember; } \
  };                                                             \
  template struct name##Access<&Class::member>
// NOLINTEND(bugprone-macro-parentheses)

#endif  // LOWTIDE_RUNTIME_HOOKS_PRIVATE_MEMBER_H_
